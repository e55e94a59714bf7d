"""The GEMM on Hopper's tensor cores. A is read through its tables and split in registers; B is packed beforehand."""
