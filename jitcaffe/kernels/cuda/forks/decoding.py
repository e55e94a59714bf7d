"""Box decoding with one thread for each box. The arithmetic is that of `formula/decoding.py`."""

from jitcaffe.kernels.cuda.forks.scalars import create_device_function
from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out, device_function
from jitcaffe.kernels.cuda.runtime.threads import get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.detection import AnchorPredictions, CellPredictions, PriorPredictions
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.formula import decoding
from jitcaffe.kernels.runtime.memory import Pointer

_decode_prior_box = create_device_function(decoding.decode_prior_box)
_decode_anchor_box = create_device_function(decoding.decode_anchor_box)
_decode_cell_box = create_device_function(decoding.decode_cell_box)


@device_function
def _get_position(box: int, x: ImageView, anchor_count: int) -> tuple[int, int, int, int]:
    """The image, row, column and anchor of the box with index `box`."""
    pixel, anchor = divmod_u32(box, anchor_count)
    image_row, column = divmod_u32(pixel, x.sizes[1])
    image, row = divmod_u32(image_row, x.sizes[0])
    return image, row, column, anchor


@CudaKernel
def _decode_priors(boxes: Out[Pointer], predictions: PriorPredictions, box_count: int) -> None:
    for box in grid_stride_range(box_count):
        item, _ = divmod_u32(box, predictions.boxes_per_prior)
        _, prior = divmod_u32(item, predictions.prior_count)
        _decode_prior_box(boxes, box, predictions, prior)


def decode_priors(boxes: Pointer, predictions: PriorPredictions) -> Launch:
    box_count = predictions.image_count * predictions.prior_count * predictions.boxes_per_prior
    return _decode_priors(get_1d_launch_config(box_count), boxes, predictions, box_count)


@CudaKernel
def _decode_anchors(boxes: Out[Pointer], scores: Out[Pointer], predictions: AnchorPredictions, box_count: int) -> None:
    for box in grid_stride_range(box_count):
        position = _get_position(box, predictions.offsets, predictions.anchor_count)
        _decode_anchor_box(boxes, scores, box, predictions, position)


def decode_anchors(boxes: Pointer, scores: Pointer, predictions: AnchorPredictions) -> Launch:
    box_count = predictions.offsets.pixels * predictions.anchor_count
    return _decode_anchors(get_1d_launch_config(box_count), boxes, scores, predictions, box_count)


@CudaKernel
def _decode_cells(
    boxes: Out[Pointer], scores: Out[Pointer], labels: Out[Pointer], predictions: CellPredictions, box_count: int
) -> None:
    for box in grid_stride_range(box_count):
        position = _get_position(box, predictions.x, predictions.anchor_count)
        _decode_cell_box(boxes, scores, labels, box, predictions, position)


def decode_cells(boxes: Pointer, scores: Pointer, labels: Pointer, predictions: CellPredictions) -> Launch:
    box_count = predictions.x.pixels * predictions.anchor_count
    return _decode_cells(get_1d_launch_config(box_count), boxes, scores, labels, predictions, box_count)
