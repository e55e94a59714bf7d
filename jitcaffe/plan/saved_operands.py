"""Finds the operands that an in-place op overwrites before a backward pass reads them."""

import enum
from collections.abc import Iterator, Mapping

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.ops.base import OpFunction
from jitcaffe.ops.forks import relu6
from jitcaffe.plan.autodiff import select_backward_calls
from jitcaffe.plan.trace import GradientFlags, LayerTrace, OpCall
from jitcaffe.storage import Storage

# Ops whose gradient uses `x` only in the test `x > 0`, each with the attribute that scales negative inputs.
_RECTIFIER_SLOPE_ATTRIBUTES = {ops.relu: "negative_slope", relu6: "negative_slope", ops.elu: "alpha"}


class Overwrite(enum.IntEnum):
    """The effect of in-place ops on a value. The effect of a sequence of ops is the maximum of theirs."""

    NONE = 0
    PRESERVES_SIGNS = 1  # `value > 0` is unchanged wherever the gradient is non-zero
    ARBITRARY = 2


def _is_rectifier(op_call: OpCall) -> bool:
    """Whether `y > 0` equals `x > 0`, so that the backward pass may read `y` as `x`."""
    slope_attribute = _RECTIFIER_SLOPE_ATTRIBUTES.get(op_call.op.forward.op)
    return slope_attribute is not None and op_call.attributes[slope_attribute] >= 0


def _classify_write(trace: LayerTrace, index: int, storage: Storage) -> Overwrite:
    """The effect of op `index` of `trace` on `storage`, which is one of its outputs."""
    op_call = trace.op_calls[index]
    inputs = list(op_call.select_operands(op_call.op.inputs).values())
    if not inputs or inputs[0].data_storage is not storage:
        return Overwrite.ARBITRARY
    if op_call.op.forward.is_copy:
        return Overwrite.NONE
    if _is_rectifier(op_call):
        return Overwrite.PRESERVES_SIGNS
    earlier_calls = trace.op_calls[:index]
    masks = [earlier.blobs["y"] for earlier in earlier_calls if earlier.op.forward.op is ops.dropout_mask]
    is_dropout = op_call.op.forward.op is ops.multiply and op_call.blobs["b"] in masks
    return Overwrite.PRESERVES_SIGNS if is_dropout else Overwrite.ARBITRARY


def record_writes(overwrites: dict[Storage, Overwrite], trace: LayerTrace, index: int) -> None:
    """Add the writes of op `index` of `trace` to `overwrites`."""
    op_call = trace.op_calls[index]
    for blob in op_call.select_operands(op_call.op.outputs).values():
        storage = blob.data_storage
        overwrites[storage] = max(overwrites.get(storage, Overwrite.NONE), _classify_write(trace, index, storage))


def _ignores_input(op_call: OpCall, function: OpFunction, gradients: Mapping[str, Blob]) -> bool:
    """Whether `gradients` are independent of `x`, although `function` declares that it reads it."""
    if function.op is ops.affine:
        return "dgain" not in gradients
    return function.op is ops.power and op_call.attributes["exponent"] == 1


def find_overwritten_operands(
    trace: LayerTrace, gradient_flags: GradientFlags, later_overwrites: Mapping[Blob, Overwrite]
) -> Iterator[tuple[int, str, str]]:
    """The operands that the gradients in `gradient_flags` depend on, and that do not survive the forward pass.

    `later_overwrites` is the effect of later layers on the bottoms and tops. Each item is the index of an op, the
    name of its operand, and the name of the operand to save for it.
    """
    overwrites = {blob.data_storage: overwrite for blob, overwrite in later_overwrites.items()}
    selection = select_backward_calls(trace, gradient_flags)
    for index, op_call in reversed(list(enumerate(trace.op_calls))):
        output_overwrites = dict(overwrites)  # an output is exposed to later ops only
        record_writes(overwrites, trace, index)
        outputs = op_call.select_operands(op_call.op.outputs)
        for function, gradients in selection[index]:
            for name, blob in op_call.select_operands(function.reads).items():
                if name == "x" and _ignores_input(op_call, function, gradients):
                    continue
                overwrite = (output_overwrites if name in outputs else overwrites).get(blob.data_storage)
                is_sign_test = name == "x" and _is_rectifier(op_call)
                if is_sign_test and overwrite is Overwrite.ARBITRARY:
                    yield index, name, "y"  # saving `x` would prevent the rectifier's fusion into its producer
                elif overwrite and not is_sign_test:
                    yield index, name, name
