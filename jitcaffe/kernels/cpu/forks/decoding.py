"""Box decoding on the CPU. The arithmetic for one box is in `formula/decoding.py`."""

from jitcaffe.kernels.cpu.runtime.executable import KernelCall, kernel, partition_work
from jitcaffe.kernels.descriptors.detection import AnchorPredictions, CellPredictions, PriorPredictions
from jitcaffe.kernels.formula.decoding import decode_anchor_box, decode_cell_box, decode_prior_box
from jitcaffe.kernels.runtime.memory import Pointer

_ELEMENTS_PER_BOX = 32  # the cost of decoding a box, for the partition into tasks


@kernel
def _decode_priors(task: int, boxes: Pointer, predictions: PriorPredictions, items_per_task: int) -> None:
    """An item is one prior of one image."""
    first_item = task * items_per_task
    prior = first_item % predictions.prior_count
    for item in range(first_item, min(first_item + items_per_task, predictions.image_count * predictions.prior_count)):
        for box in range(item * predictions.boxes_per_prior, (item + 1) * predictions.boxes_per_prior):
            decode_prior_box(boxes, box, predictions, prior)
        prior = prior + 1 if prior + 1 < predictions.prior_count else 0


def decode_priors(boxes: Pointer, predictions: PriorPredictions) -> KernelCall:
    item_count = predictions.image_count * predictions.prior_count
    task_count, items_per_task = partition_work(item_count, _ELEMENTS_PER_BOX * predictions.boxes_per_prior)
    return _decode_priors(task_count, boxes, predictions, items_per_task)


@kernel
def _decode_anchors(task: int, boxes: Pointer, scores: Pointer, predictions: AnchorPredictions) -> None:
    """A task is one row of one image's maps."""
    height, width = predictions.offsets.sizes
    image, row = divmod(task, height)
    for column in range(width):
        for anchor in range(predictions.anchor_count):
            box = (task * width + column) * predictions.anchor_count + anchor
            decode_anchor_box(boxes, scores, box, predictions, (image, row, column, anchor))


def decode_anchors(boxes: Pointer, scores: Pointer, predictions: AnchorPredictions) -> KernelCall:
    return _decode_anchors(predictions.offsets.batch * predictions.offsets.sizes[0], boxes, scores, predictions)


@kernel
def _decode_cells(task: int, boxes: Pointer, scores: Pointer, labels: Pointer, predictions: CellPredictions) -> None:
    """A task is one row of one image's map."""
    height, width = predictions.x.sizes
    image, row = divmod(task, height)
    for column in range(width):
        for anchor in range(predictions.anchor_count):
            box = (task * width + column) * predictions.anchor_count + anchor
            decode_cell_box(boxes, scores, labels, box, predictions, (image, row, column, anchor))


def decode_cells(boxes: Pointer, scores: Pointer, labels: Pointer, predictions: CellPredictions) -> KernelCall:
    return _decode_cells(predictions.x.batch * predictions.x.sizes[0], boxes, scores, labels, predictions)
