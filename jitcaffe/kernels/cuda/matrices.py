"""GEMM on strided matrices, with special cases for a single row."""

from jitcaffe.kernels.cuda import gemm
from jitcaffe.kernels.cuda.elementwise import map_elementwise
from jitcaffe.kernels.cuda.gemv import multiply_vector
from jitcaffe.kernels.cuda.indirection import IndirectionTable
from jitcaffe.kernels.cuda.operands import GemmSize, Operand
from jitcaffe.kernels.cuda.runtime.jit import Launch
from jitcaffe.kernels.cuda.split_k import PartialSums, reduce_splits
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import WeightSource
from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.descriptors.operands import ColumnSums, MatrixView, PerRow
from jitcaffe.kernels.formula.inline import inline
from jitcaffe.kernels.formula.primitives import Vector
from jitcaffe.kernels.runtime.memory import allocate_scratch, get_null_pointer


def _to_operand(matrix: StridedMatrix) -> Operand:
    start, rows, columns, row_stride, column_stride = matrix
    return Operand(
        start, IndirectionTable.from_axes((rows, row_stride)), IndirectionTable.from_axes((columns, column_stride))
    )


def multiply_matrices(
    c: StridedMatrix, a: StridedMatrix, b: StridedMatrix, epilogue: Epilogue | None = None
) -> list[Launch]:
    return gemm.multiply(
        _to_operand(a), _to_operand(b).transposed(), _to_operand(c), epilogue or Epilogue.none(c.start)
    )


@inline
def _multiply_weight(weight: Vector, x: Vector) -> Vector:
    return weight * x


def multiply_by_weights(
    y: StridedMatrix, x: StridedMatrix, weights: WeightSource, is_input_major: bool, epilogue: Epilogue
) -> list[Launch]:
    input_count = x.columns
    output_count = y.columns
    if y.rows != 1:
        start = get_null_pointer(y.start.dtype)
        input_major = StridedMatrix.dense(start, input_count, output_count)
        layout = input_major.transposed() if is_input_major else StridedMatrix.dense(start, output_count, input_count)
        return gemm.multiply_by_weights(_to_operand(x), _to_operand(layout), weights, _to_operand(y), epilogue)
    w = weights.plain()
    if not is_input_major:
        return [multiply_vector(w, x.start, y.start, epilogue, output_count, input_count)]
    sums = allocate_scratch(output_count, w.dtype)  # a single row is memory-bound, and would leave tiles nearly empty
    steps = map_elementwise(
        _multiply_weight, input_count, output_count, [MatrixView(w, output_count), PerRow(x.start)], [ColumnSums(sums)]
    )
    return [
        *steps,
        reduce_splits(
            PartialSums(sums, 1, GemmSize(1, output_count, input_count), output_count), _to_operand(y), epilogue
        ),
    ]
