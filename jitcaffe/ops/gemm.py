"""Matrix multiplication, `c = a @ b`. No layer declares this op; `algorithms` composes other passes from it."""

from jitcaffe.kernels.descriptors.matrix import StridedMatrix
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import LoweringContext, Op

gemm = Op("gemm", "a b", "c")
gemm.accumulated = {"c"}
gemm.reference = lambda a, b: a @ b


@gemm.register_forward()
def _gemm_forward(context: LoweringContext) -> list[Step]:
    a, b = (StridedMatrix.dense(context.input(name), *context.shapes[name]) for name in "ab")
    return context.backend.multiply_matrices(StridedMatrix.dense(context.output("c"), a.rows, b.columns), a, b)
