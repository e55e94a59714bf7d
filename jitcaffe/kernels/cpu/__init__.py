"""Kernels for the CPU, and the functions that partition work into kernel calls."""
