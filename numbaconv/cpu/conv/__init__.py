"""The convolution algorithms. None of them imports another."""
