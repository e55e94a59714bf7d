"""How CPU kernels are compiled and run: the njit policy, SIMD vectors, the thread pool and CPU detection."""
