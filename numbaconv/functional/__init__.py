"""The public kernels: they check their arguments, allocate their results, and dispatch."""
