"""Regenerate the table of op signatures in kernels.md: python docs/list_ops.py"""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from jitcaffe import ops
from jitcaffe.lab.op_cases import get_samples_by_op
from jitcaffe.ops import forks
from jitcaffe.ops.base import Op, OpFunction
from jitcaffe.ops.custom.array_kernel import flatten_attributes

PAGE_PATH = Path(__file__).with_name("kernels.md")
TABLE_HEADER = "| Op | Layers | Passes | Settings |\n|---|---|---|---|\n"
# The layer types and attributes of the ops in `jitcaffe.ops` for which `check` has no sample layer.
OPS_WITHOUT_SAMPLES = {
    "gemm": (["Convolution", "InnerProduct"], []),
    "dropout_mask": (["Dropout"], ["ratio"]),
    "stochastic_pool": (["Pooling"], ["outputs", "kernel_size", "stride", "pad", "dilation"]),
}
FORK_LAYER_TYPES = {
    "decode_anchors": ["Proposal"],
    "decode_cells": ["Yolov3DetectionOutput"],
    "decode_priors": ["DetectionOutput"],
    "mish": ["Mish"],
    "position_sensitive_pool": ["PSROIPooling"],
    "prior_boxes": ["PriorBox"],
    "region_pool": ["ROIPooling"],
    "relu6": ["ReLU6"],
    "resample": ["Upsample", "Interp"],
    "smooth_l1": ["SmoothL1Loss"],
    "suppress": ["DetectionOutput", "Proposal", "Yolov3DetectionOutput"],
    "transpose": ["Permute", "ShuffleChannel", "Reorg"],
    "unit_length": ["Normalize"],
    "unpool": ["Upsample"],
}


def _list_ops(module: ModuleType) -> list[tuple[str, Op]]:
    return [(name, value) for name, value in sorted(vars(module).items()) if isinstance(value, Op)]


def _format_signature(function: OpFunction) -> str:
    name = "forward" if function.is_forward else function.writes[0]
    return f"`{name}`: {' '.join(function.reads)} → {' '.join(function.writes)}"


def _join_unique(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _format_row(name: str, op: Op, layer_types: list[str], attribute_names: list[str]) -> str:
    signatures = "<br>".join(_format_signature(function) for function in (op.forward, *op.backward) if function.writes)
    return f"| `{name}` | {_join_unique(layer_types)} | {signatures} | {_join_unique(attribute_names)} |\n"


def _format_core_row(name: str, op: Op) -> str:
    if name in OPS_WITHOUT_SAMPLES:
        return _format_row(name, op, *OPS_WITHOUT_SAMPLES[name])
    samples = get_samples_by_op().get(op, ())
    layer_types = [sample.type for sample, _ in samples]
    attribute_names = [key for _, attributes in samples for key in flatten_attributes(attributes)]
    return _format_row(name, op, layer_types, attribute_names)


def _format_fork_row(name: str, op: Op) -> str:
    """The attributes are the parameters of the op's NumPy reference that are not operands."""
    attribute_names = [key for key in inspect.signature(op.reference).parameters if key not in op.inputs]
    return _format_row(f"forks.{name}", op, FORK_LAYER_TYPES[name], attribute_names)


def regenerate_table(page: str) -> str:
    """Return the Markdown text `page` with its op table regenerated."""
    rows = [_format_core_row(name, op) for name, op in _list_ops(ops)]
    rows += [_format_fork_row(name, op) for name, op in _list_ops(forks)]
    table = TABLE_HEADER + "".join(rows)
    return re.sub(r"^\| Op \| Layers \|.*\n(\|.*\n)*", lambda _: table, page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE_PATH.write_text(regenerate_table(PAGE_PATH.read_text()))
