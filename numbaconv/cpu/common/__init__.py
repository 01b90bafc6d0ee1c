"""What several algorithms share: the microkernel, packing, blocking, and wrappers of plans."""
