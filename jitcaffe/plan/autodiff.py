"""Reverse-mode differentiation: derives a layer's backward instructions from its op calls."""

from collections.abc import Iterator
from typing import NamedTuple

from jitcaffe.blob import Blob
from jitcaffe.ops.base import OpFunction
from jitcaffe.plan.ir import Instruction
from jitcaffe.plan.trace import GradientFlags, LayerTrace, get_data_refs, get_diff_refs


class BackwardCall(NamedTuple):
    """A backward function, and the blob of each gradient that it must write, by gradient name."""

    function: OpFunction
    gradients: dict[str, Blob]


def select_backward_calls(trace: LayerTrace, gradient_flags: GradientFlags) -> list[list[BackwardCall]]:
    """For each op call in `trace`, the backward functions that contribute to the gradients in `gradient_flags`."""
    bottom_flags, parameter_flags = gradient_flags
    flags = zip((*trace.bottoms, *trace.parameters), (*bottom_flags, *parameter_flags), strict=True)
    requires_gradient = {blob for blob, is_required in flags if is_required}
    selection = []
    for op_call in trace.op_calls:
        backward_calls = []
        for function in op_call.op.backward:
            candidates = op_call.select_operands(function.writes, "d")
            gradients = {name: blob for name, blob in candidates.items() if blob in requires_gradient}
            if gradients:
                backward_calls.append(BackwardCall(function, gradients))
        selection.append(backward_calls)

        outputs = op_call.select_operands(op_call.op.outputs).values()
        if backward_calls:
            requires_gradient.update(outputs)
        else:
            requires_gradient.difference_update(outputs)
    return selection


def generate_backward_instructions(trace: LayerTrace, gradient_flags: GradientFlags) -> Iterator[Instruction]:
    """A parameter's gradient accumulates. Any other gradient is the sum of the contributions of this layer's ops."""
    selection = select_backward_calls(trace, gradient_flags)
    has_diff = {*trace.tops, *trace.parameters}
    for index, op_call in reversed(list(enumerate(trace.op_calls))):
        outputs = op_call.select_operands(op_call.op.outputs).values()
        outputs_with_diff = has_diff.intersection(outputs)
        has_diff.difference_update(outputs)
        if outputs and not outputs_with_diff:
            continue

        saved_blobs = {name: operand.blob for name, operand in trace.saved_operands.get(index, {}).items()}
        shapes = op_call.shapes | {"d" + name: shape for name, shape in op_call.shapes.items()}
        for call_index, (function, gradients) in enumerate(selection[index]):
            accumulated_writes = set()
            for name, blob in gradients.items():
                if blob in has_diff:
                    accumulated_writes.add(name)
                has_diff.add(blob)
            operands = {
                name: saved_blobs.get(name, blob) for name, blob in op_call.select_operands(function.reads).items()
            }
            output_gradients = {
                name: blob
                for name, blob in op_call.select_operands(function.reads, "d").items()
                if blob in outputs_with_diff
            }
            yield Instruction(
                function,
                get_data_refs(operands) | get_diff_refs(output_gradients),
                get_diff_refs(gradients),
                shapes,
                op_call.attributes,
                trace.label,
                frozenset(accumulated_writes),
                continues_op=call_index > 0,
            )
