"""The DummyData layer: tops made by fillers."""

from collections.abc import Sequence

from jitcaffe.errors import DefinitionError
from jitcaffe.layer_types.fillers import fill
from jitcaffe.layer_types.layer import Blobs, Layer, at_least, exactly
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.proto import caffe_pb2

_LEGACY_AXES = ("num", "channels", "height", "width")


@register_layer("DummyData")
class DummyData(Layer):
    """Tops that fillers make.

    A constant top is filled once, so scripts may use it as an input. Others are drawn anew in every pass.
    """

    bottoms = exactly(0)
    tops = at_least(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        param, count = self.param.dummy_data_param, len(top)
        if not any(getattr(param, axis) for axis in _LEGACY_AXES):
            shapes = [tuple(shape.dim) for shape in _for_each_top(param.shape, "shape", count)]
        elif param.shape:
            raise DefinitionError("dummy_data_param has both shape and the older num, channels, height and width")
        else:
            shapes = list(
                zip(*(_for_each_top(getattr(param, axis), axis, count) for axis in _LEGACY_AXES), strict=True)
            )
        self._fillers = _for_each_top(param.data_filler or [caffe_pb2.FillerParameter()], "data_filler", count)
        for blob, shape, filler in zip(top, shapes, self._fillers, strict=True):
            blob.reshape(shape)
            fill(blob, filler)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        for blob, filler in zip(top, self._fillers, strict=True):
            if filler.type != "constant":
                fill(blob, filler)


def _for_each_top[Setting](settings: Sequence[Setting], field: str, tops: int) -> list[Setting]:
    if len(settings) not in (1, tops):
        raise DefinitionError(f"{field} is given {len(settings)} times; give it once, or once for each of {tops} tops")
    return list(settings) * (tops // len(settings))
