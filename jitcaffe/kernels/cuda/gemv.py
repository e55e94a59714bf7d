"""The memory-bound matrix-vector multiplication `y = epilogue(matrix @ x)`."""

from numba import cuda

from jitcaffe.kernels.cuda.epilogue import apply_epilogue
from jitcaffe.kernels.cuda.runtime.intrinsics import load
from jitcaffe.kernels.cuda.runtime.jit import (
    MAX_BLOCK_THREADS,
    CudaKernel,
    Launch,
    LaunchConfig,
    Out,
    Scalar,
    kernel_template,
)
from jitcaffe.kernels.cuda.runtime.threads import (
    choose_lanes,
    get_current_device,
    reduce_column_sums,
    round_up_to_power_of_two,
)
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.runtime.memory import Pointer, ceil_divide

_ROWS_PER_BLOCK = 4  # they share the loads of `x`, and keep as many loads of the matrix in flight
_SCRATCH_SIZE = _ROWS_PER_BLOCK * MAX_BLOCK_THREADS


@kernel_template
def _create_gemv_kernel(scalar_type: Scalar, lanes: int) -> CudaKernel:
    def gemv(matrix: Pointer, x: Pointer, y: Out[Pointer], epilogue: Epilogue, rows: int, columns: int) -> None:
        scratch = cuda.shared.array(_SCRATCH_SIZE, scalar_type)
        sums = cuda.local.array(_ROWS_PER_BLOCK, scalar_type)
        first_row = cuda.blockIdx.x * _ROWS_PER_BLOCK
        for index in range(_ROWS_PER_BLOCK):
            sums[index] = 0
        for column in range(cuda.threadIdx.y * lanes, columns, cuda.blockDim.y * lanes):
            inputs = load(x, column, lanes)
            for index in range(_ROWS_PER_BLOCK):
                weights = load(matrix, min(first_row + index, rows - 1) * columns + column, lanes)
                for lane in range(lanes):
                    sums[index] += weights[lane] * inputs[lane]
        reduce_column_sums(scratch, sums, 0, _ROWS_PER_BLOCK)
        for index in range(_ROWS_PER_BLOCK):
            row = first_row + index
            if cuda.threadIdx.y == 0 and row < rows:
                apply_epilogue(sums, index, 1, epilogue, row, row)
                y[row] = sums[index]

    # Eight blocks fill a multiprocessor, but the loads in flight need more registers than that leaves.
    return CudaKernel(gemv, (MAX_BLOCK_THREADS, 4))


def multiply_vector(matrix: Pointer, x: Pointer, y: Pointer, epilogue: Epilogue, rows: int, columns: int) -> Launch:
    """`matrix` is dense and row-major."""
    lanes = choose_lanes((matrix, x), [columns])
    block_count = ceil_divide(rows, _ROWS_PER_BLOCK)
    # With many blocks, a smaller block size keeps all of them resident, which avoids a tail.
    max_threads = (
        get_current_device().threads // 2
        if block_count > 4 * get_current_device().multiprocessors
        else get_current_device().threads
    )
    config = LaunchConfig((block_count,), (1, round_up_to_power_of_two(columns // lanes, max_threads)))
    return _create_gemv_kernel(y.dtype.type, lanes)(config, matrix, x, y, epilogue, rows, columns)
