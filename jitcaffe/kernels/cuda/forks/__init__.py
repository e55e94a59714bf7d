"""GPU kernels that only the layers of forks need."""
