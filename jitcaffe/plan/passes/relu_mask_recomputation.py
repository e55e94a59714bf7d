"""Lets the fused BatchNorm gradient recompute a ReLU's mask from its own input, which saves reading one array.

This rewrite needs both directions, so it acts on instructions, before the backward graph is built.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jitcaffe import ops
from jitcaffe.plan.ir import Instruction, StorageRef

_RELU_BACKWARD = ops.relu.get_backward_function("dx")


def attach_relu_shifts(forward: Iterable[Instruction], backward: Iterable[Instruction]) -> list[Instruction]:
    """Give each ReLU gradient in `backward` the bias of the in-place Scale before it, as the operand `shift`.

    Valid only if no storage changes between the two passes.
    """
    writers: dict[StorageRef, list[Instruction]] = defaultdict(list)
    for instruction in forward:
        if not instruction.function.is_copy:
            for ref in instruction.writes.values():
                writers[ref].append(instruction)
    instructions = []
    for instruction in backward:
        if instruction.function is _RELU_BACKWARD:
            instruction = _attach_shift(instruction, writers[instruction.reads["x"]])
        instructions.append(instruction)
    return instructions


def _attach_shift(relu_backward: Instruction, writers: Sequence[Instruction]) -> Instruction:
    """`writers` are the forward instructions that write the ReLU's blob. The last two must be Scale and this ReLU."""
    if [writer.function for writer in writers[-2:]] != [ops.affine.forward, ops.relu.forward]:
        return relu_backward
    scale, relu_forward = writers[-2:]
    is_same_op_call = relu_forward.attributes is relu_backward.attributes
    if not is_same_op_call or not {"gain", "bias"} <= scale.reads.keys():
        return relu_backward
    reads = relu_backward.reads | {"shift": scale.reads["bias"]}
    shapes = relu_backward.shapes | {"shift": scale.shapes["bias"]}
    return relu_backward._replace(reads=reads, shapes=shapes)
