"""Matrix multiplication: one micro-kernel and its driver, which every GEMM and dense convolution uses."""
