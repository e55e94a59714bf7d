"""Row gathering and top-k selection."""

import math
from collections.abc import Iterator

import numpy as np

from jitcaffe.errors import DataError
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.kernels.descriptors.operands import ColumnSums, MatrixView
from jitcaffe.kernels.formula.basic import identity
from jitcaffe.kernels.runtime.memory import Pointer, allocate_scratch
from jitcaffe.kernels.runtime.steps import PythonStep, Step
from jitcaffe.ops.base import LoweringContext, Op

# `y[i] = x[indices[i]] + bias`. Indices are truncated to integers.
take = Op("take", "x indices bias")
take.reference = lambda x, indices, bias=0: x[indices.astype(int)] + bias


def check_indices(indices: Pointer, count: int, limit: int) -> None:
    values = indices[:count]
    # `argmin` and `argmax` find a NaN too, and start in a fraction of the time that `min` and `max` take.
    if count and not (values.item(values.argmin()) >= 0 and values.item(values.argmax()) < limit):
        position = int(np.argmin((values >= 0) & (values.astype(np.float64) < limit)))
        raise DataError(f"index {values[position]:g} at position {position} must be at least 0 and below {limit}")


def _create_index_check(context: LoweringContext) -> Step:
    return PythonStep(check_indices, (context.input("indices"), context.count("indices"), context.shapes["x"][0]))


def _select_row_layouts(
    context: LoweringContext, src_name: str, dst_name: str
) -> tuple[ChannelView | None, ChannelView | None]:
    """Rows are copied whole, so they may stay channels-last."""
    layout = context.get_layout(src_name)
    if (
        not layout
        or layout.outer != context.shapes[src_name][0]
        or len(context.shapes["indices"]) != 1
        or "bias" in context.shapes
    ):
        return None, None
    return layout, layout._replace(outer=context.shapes[dst_name][0]).layout


def _get_row_size(context: LoweringContext) -> int:
    return math.prod(context.shapes["x"][1:])


@take.register_forward()
def _take_forward(context: LoweringContext) -> Iterator[Step]:
    src_layout, dst_layout = _select_row_layouts(context, "x", "y")
    yield _create_index_check(context)
    operands = (
        context.output("y", dst_layout),
        context.input("x", src_layout),
        context.input("indices"),
        context.input("bias"),
    )
    yield context.backend.gather_rows(*operands, context.count("indices"), _get_row_size(context))


@take.register_backward("dy indices", "dx")
def _take_backward(context: LoweringContext) -> Iterator[Step]:
    src_layout, dst_layout = _select_row_layouts(context, "dy", "dx")
    groups, sort_step = context.backend.host.group_rows(
        context.input("indices"), context.count("indices"), context.shapes["x"][0]
    )
    yield from (_create_index_check(context), sort_step)
    dx = context.output("dx", dst_layout)
    residual = context.input("residual", dst_layout)
    if residual and residual.buffer is not dx.buffer:
        yield from context.backend.copy_strided(dx, residual, [(context.count("dx"), 1, 1)])
    yield context.backend.sum_row_groups(
        dx, context.input("dy", src_layout), groups, _get_row_size(context), adds=bool(residual)
    )


_take_backward.may_overwrite_residual = True  # so unselected rows of a large table are never touched


@take.register_backward("dy", "dbias")
def _take_bias_gradient(context: LoweringContext) -> Iterator[Step]:
    dy = MatrixView(context.input("dy"), _get_row_size(context))
    yield from context.backend.map_elementwise(
        identity, context.count("indices"), _get_row_size(context), [dy], [ColumnSums(context.output("dbias"))]
    )


# The `k` largest along the channel axis of `view`. `shows` lists the parts of `y`: "indices", "values" or both.
top_k = Op("top_k", "x")


@top_k.register_reference
def _top_k_reference(x: np.ndarray, view: ChannelView, k: int, shows: tuple[str, ...]) -> np.ndarray:
    indices = np.argsort(x.reshape(view), axis=1, kind="stable")[:, ::-1][:, :k]
    outputs = {"indices": indices, "values": np.take_along_axis(x.reshape(view), indices, 1)}
    return np.concatenate([outputs[name] for name in shows], 1)


@top_k.register_forward()
def _top_k_forward(context: LoweringContext) -> Iterator[Step]:
    view, k, shows = (context.attributes[name] for name in ("view", "k", "shows"))
    width = k * len(shows)
    y = context.output("y", view._replace(channels=width).layout)

    def locate_output(name: str) -> MatrixView:
        if name in shows:
            return MatrixView(y + k * shows.index(name), width)
        return MatrixView(allocate_scratch(view.pixels * k, context.dtype), k)

    indices = locate_output("indices")
    values = locate_output("values")
    if width == 1 and view.inner > 1:
        yield context.backend.find_column_maxima(context.input("x"), view, indices.start, values.start)
    else:
        yield context.backend.find_row_top_k(
            context.get_input_rows("x", view), view.pixels, view.channels, k, indices, values
        )
