"""Convolution. Each algorithm imports the shared modules here, and never another algorithm.

The algorithms, in the order to read them: `direct`, `tiled`, `gemm`, `tensor_core`, `depthwise`,
`stencil`.
All but `direct` are called tuned. They compute only a plain convolution (`plain_conv`), with zero
padding and 32-bit indices. `phases`, `padding`, `batch_chunks` and `non_finite` do the rest.
"""
