"""The CUDA backend: its kernels, and in `runtime/` their devices, memory and launching."""
