"""Kernels that only the layers of forks need."""
