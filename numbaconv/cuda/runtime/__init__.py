"""Compile kernels and launch them, on a GPU or on the emulator. No kernel is defined here."""
