"""Convolution algorithms: implicit GEMM, Winograd and depthwise. `dispatch` chooses among them."""
