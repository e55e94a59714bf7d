"""Everything that numba compiles. Kernels see pointers and numbers, never a Blob or a message."""
