"""The registry of export rules, which translate an op, or the final step of a detection layer, to ONNX.

An op's rule takes its inputs as tensors and its attributes, by name, as its NumPy reference does. It may also ask
for the `graph`, and for `shapes`, those of all operands. It returns its first output or a dict of outputs, each in
any shape that keeps Caffe's order. Sizes that follow the batch are `DynamicSize`, in attributes too.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from jitcaffe.ops.base import Op

ExportRule = Callable[..., Any]
R = TypeVar("R", bound=ExportRule)

op_rules: dict[Op, ExportRule] = {}
layer_rules: dict[type, ExportRule] = {}  # from the outputs of the layer's last op to its tops


def register_rule(*keys: Op | type) -> Callable[[R], R]:
    def register(rule: R) -> R:
        for key in keys:
            if isinstance(key, Op):
                op_rules[key] = rule
            else:
                layer_rules[key] = rule
        return rule

    return register
