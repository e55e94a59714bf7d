"""Ops that apply one formula to each element, in the layout that their inputs already have.

A formula is an `@inline_formula` function of vectors, which declares the operands, gradients and attributes that it
takes. Compiled code is cached by the formula's source file, so its helper functions must be in the same file.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import Input
from jitcaffe.kernels.formula.inline import Formula, get_input_names
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.base import FormulaSelector, LoweringContext, Op


def lower_formula(
    context: LoweringContext, formula: Formula, outputs: Sequence[str], **extra_scalars: Input
) -> list[Step]:
    """The steps of `formula` over operands of equal size. `extra_scalars` extend or override the attributes."""
    scalars = {**context.attributes, **extra_scalars}
    input_names = get_input_names(formula)
    operand_names = [name for name in input_names if name not in scalars]
    channels_last_view = next(filter(None, map(context.get_layout, operand_names)), None)
    view = channels_last_view or ChannelView(1, context.count(operand_names[0]), 1)
    sources = [scalars[name] if name in scalars else context.get_input_rows(name, view) for name in input_names]
    destinations = [context.get_output_rows(name, view) for name in outputs]
    return context.backend.map_elementwise(formula, view.pixels, view.channels, sources, destinations)


def register_forward_formula(op: Op, select_formula: FormulaSelector) -> None:
    """Register the forward function of `op` as a formula, which makes it eligible for element-wise fusion."""

    @op.register_forward(is_elementwise=True)
    def lower_forward(context: LoweringContext) -> list[Step]:
        formula, derived_scalars = select_formula(context.attributes)
        return lower_formula(context, formula, ["y"], **derived_scalars)

    op.forward.select_formula = select_formula


def create_elementwise_op(
    name: str, formula: Formula, reference: Callable[..., Any], inputs: str = "x", **gradients: Formula
) -> Op:
    """Create an op with the output `y`. `gradients` has a formula for each differentiable input, as in `dx=...`."""
    op = Op(name, inputs)
    register_forward_formula(op, lambda attributes: (formula, {}))
    op.reference = reference
    for gradient_name, gradient_formula in gradients.items():
        _register_gradient_formula(op, gradient_name, gradient_formula)
    return op


def _register_gradient_formula(op: Op, gradient_name: str, formula: Formula) -> None:
    operand_names = {prefix + name for name in (*op.inputs, *op.outputs) for prefix in ("", "d")}
    reads = " ".join(name for name in get_input_names(formula) if name in operand_names)
    lower = partial(lower_formula, formula=formula, outputs=[gradient_name])
    op.register_backward(reads, gradient_name, is_elementwise=True)(lower)
