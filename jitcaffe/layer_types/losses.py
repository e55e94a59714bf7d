"""Layers that reduce predictions and labels to a scalar: the losses and Accuracy."""

import math
from typing import Any, ClassVar

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.formats import read_blob
from jitcaffe.kernels.descriptors.layout import ChannelView
from jitcaffe.layer_types.layer import Blobs, Layer, between, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.proto.caffe_pb2 import AccuracyParameter, LossParameter


def _get_ignore_label(param: LossParameter | AccuracyParameter) -> int | None:
    return param.ignore_label if param.HasField("ignore_label") else None


def _get_normalizer(param: LossParameter, default_mode: int, batch_size: int, label_count: int) -> int | None:
    """Return the loss divisor, or None if it is the number of non-ignored labels, which each pass must count."""
    mode = default_mode
    if param.HasField("normalization"):
        mode = param.normalization
    elif param.HasField("normalize"):
        mode = param.VALID if param.normalize else param.BATCH_SIZE
    valid_count = label_count if _get_ignore_label(param) is None else None
    return {param.FULL: label_count, param.VALID: valid_count, param.BATCH_SIZE: batch_size, param.NONE: 1}[mode]


class _Metric(Layer):
    """Base class of the layers whose first top is a scalar computed from predictions and labels."""

    bottoms = exactly(2)
    tops = exactly(1)
    label_bottoms: ClassVar[tuple[int, ...]] = (1,)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if any(y is x for y in top for x in bottom):
            raise DefinitionError(
                "this layer type cannot work in place: its top names must differ from its bottom names"
            )

    def apply_class_indices(
        self, labels: Blob, view: ChannelView, ignore_label: int | None, normalizer: int | None
    ) -> dict[str, Blob]:
        """Declare the op that validates `labels`, and return its outputs, `index` and `divisor`."""
        if labels.count != view.pixels:
            raise ShapeError(
                f"expected a label for each of its {view.pixels} predictions among {view.channels} classes, got "
                f"labels of shape {labels.shape}"
            )
        outputs = {"index": self.hidden("index", [labels.count]), "divisor": self.hidden("divisor", ())}
        attributes = {"classes": view.channels, "ignored": ignore_label, "normalizer": normalizer}
        self.apply(ops.class_indices, labels=labels, **attributes, **outputs)
        return outputs


@register_layer("Accuracy")
class Accuracy(_Metric):
    """The fraction of labels that are among the `top_k` scores, overall and optionally per class."""

    tops = between(1, 2)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.accuracy_param
        x, labels = bottom
        view = ChannelView.from_shape(x.shape, x.axis(param.axis))
        if param.top_k > view.channels:
            raise ShapeError(f"top_k is {param.top_k}, but there are only {view.channels} classes")
        outputs = dict(zip(("y", "by_class"), top, strict=False))
        for y, shape in zip(top, ((), (view.channels,)), strict=False):
            y.reshape(shape)
        label_operands = self.apply_class_indices(labels, view, _get_ignore_label(param), None)
        self.apply(ops.accuracy, x=x, view=view, top_k=param.top_k, **label_operands, **outputs)


class _Loss(_Metric):
    is_loss = True

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        first_shape = bottom[0].shape
        second_shape = bottom[1].shape
        if not first_shape or first_shape[:1] != second_shape[:1]:
            raise ShapeError(
                f"the bottoms must have the same first axis, but have shapes {first_shape} and {second_shape}"
            )
        top[0].reshape(())
        self.apply_loss(bottom, top)

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        """Declare the ops. The first two bottoms are known to have the same batch size."""

    def prepare_softmax_operands(self, bottom: Blobs, top: Blobs, axis: int) -> dict[str, Any]:
        """Return the operands of a loss that applies a softmax along `axis`. A second top gets the probabilities."""
        x = bottom[0]
        param = self.param.loss_param
        view = ChannelView.from_shape(x.shape, x.axis(axis))
        probabilities = top[1] if len(top) > 1 else self.hidden("shares", x.shape)
        probabilities.reshape(x.shape)
        normalizer = _get_normalizer(param, param.VALID, view.outer, view.pixels)
        label_operands = self.apply_class_indices(bottom[1], view, _get_ignore_label(param), normalizer)
        return {"x": x, "y": top[0], "shares": probabilities, "view": view, **label_operands}

    def prepare_flat_operands(self, bottom: Blobs, top: Blobs) -> dict[str, Any]:
        """Return the operands of a loss that flattens all axes after the first into the class axis."""
        x = bottom[0]
        view = ChannelView(x.shape[0], math.prod(x.shape[1:]), 1)
        return {"x": x, "y": top[0], "view": view, **self.apply_class_indices(bottom[1], view, None, view.outer)}


@register_layer("SoftmaxWithLoss")
class SoftmaxWithLoss(_Loss):
    """The cross-entropy between the softmax of the scores and the labels."""

    tops = between(1, 2)

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        self.apply(ops.softmax_loss, **self.prepare_softmax_operands(bottom, top, self.param.softmax_param.axis))


@register_layer("InfogainLoss")
class InfogainLoss(_Loss):
    """The softmax cross-entropy, weighted by an information gain matrix."""

    bottoms = between(2, 3)
    tops = between(1, 2)
    label_bottoms = (1, 2)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        super().setup(bottom, top)
        if len(bottom) > 2:
            self._matrix = bottom[2]
        elif source := self.param.infogain_loss_param.source:
            stored_matrix = read_blob(source)
            self._matrix = Blob(stored_matrix.shape, self.dtype)
            self._matrix.write(stored_matrix.data)
        else:
            raise DefinitionError("the layer needs its matrix, as a third bottom or as infogain_loss_param.source")

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        operands = self.prepare_softmax_operands(bottom, top, self.param.infogain_loss_param.axis)
        class_count = operands["view"].channels
        if self._matrix.count != class_count**2:
            raise ShapeError(f"the matrix must be {class_count} by {class_count}, but has shape {self._matrix.shape}")
        self.apply(ops.infogain_loss, matrix=self._matrix, **operands)


@register_layer("MultinomialLogisticLoss")
class MultinomialLogisticLoss(_Loss):
    """The mean negative logarithm of the labels' probabilities."""

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        self.apply(ops.logistic_loss, **self.prepare_flat_operands(bottom, top))


@register_layer("HingeLoss")
class HingeLoss(_Loss):
    """The one-versus-all hinge loss, with the L1 or L2 norm."""

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.hinge_loss_param
        self.apply(ops.hinge_loss, power=2 if param.norm == param.L2 else 1, **self.prepare_flat_operands(bottom, top))


def _check_equal_counts(a: Blob, b: Blob) -> None:
    if a.count != b.count:
        raise ShapeError(f"the bottoms must have the same number of elements, but have shapes {a.shape} and {b.shape}")


@register_layer("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(_Loss):
    """The cross-entropy between the sigmoid of each score and its target."""

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.loss_param
        x, target = bottom
        _check_equal_counts(x, target)
        normalizer = _get_normalizer(param, param.BATCH_SIZE, x.shape[0], x.count)
        attributes = {"ignored": _get_ignore_label(param), "normalizer": normalizer}
        intermediates = {"shares": self.hidden("shares", x.shape), "divisor": self.hidden("divisor", ())}
        self.apply(ops.sigmoid_loss, x=x, target=target, y=top[0], **intermediates, **attributes)


@register_layer("EuclideanLoss")
class EuclideanLoss(_Loss):
    """Half the squared distance between the bottoms, averaged over the batch."""

    label_bottoms = ()

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        a, b = bottom
        _check_equal_counts(a, b)
        self.apply(ops.euclidean_loss, a=a, b=b, y=top[0], difference=self.hidden("difference", a.shape))


@register_layer("ContrastiveLoss")
class ContrastiveLoss(_Loss):
    """Penalises the distance of similar pairs, and any distance below `margin` of dissimilar pairs."""

    bottoms = exactly(3)
    label_bottoms = (2,)

    def apply_loss(self, bottom: Blobs, top: Blobs) -> None:
        param = self.param.contrastive_loss_param
        a, b, similar = bottom
        _check_equal_counts(a, b)
        if similar.count != a.shape[0]:
            raise ShapeError(
                f"expected a label for each of its {a.shape[0]} pairs, got labels of shape {similar.shape}"
            )
        intermediates = {
            "difference": self.hidden("difference", a.shape),
            "squares": self.hidden("squares", a.shape[:1]),
        }
        attributes = {"margin": param.margin, "is_legacy": param.legacy_version}
        self.apply(ops.contrastive_loss, a=a, b=b, similar=similar, y=top[0], **intermediates, **attributes)
