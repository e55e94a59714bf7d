"""Selectable kernels: users' functions for either device, and the built-in algorithms that are chosen by name."""
