"""The WindowData layer: windows cropped from images and warped to a square, for training R-CNN."""

from functools import partial

from jitcaffe.data.position import DataPosition
from jitcaffe.data.transformer import Transformer
from jitcaffe.data.windows import WindowLoader, WindowSampler
from jitcaffe.layer_types.ignored_fields import find_ignored_color_fields, find_misplaced_fields
from jitcaffe.layer_types.prefetching import LoaderFactory, PrefetchingLayer, get_source_param
from jitcaffe.layer_types.registry import register_layer


@register_layer("WindowData")
class WindowData(PrefetchingLayer):
    """Batches of object and background windows, as R-CNN trains on."""

    def open_source(self, transformer: Transformer, position: DataPosition) -> tuple[LoaderFactory, DataPosition]:
        param = self.param
        self.report_ignored_fields(
            find_misplaced_fields(param, "window_data_param", ["mean_file", "crop_size", "mirror"])
        )
        self.report_ignored_fields(find_misplaced_fields(param, "transform_param", ["scale"], "window_data_param"))
        self.report_ignored_fields(find_ignored_color_fields(param.transform_param, 3, "it always decodes in colour"))
        sampler = WindowSampler(get_source_param(param, "window_data_param"), transformer)
        return partial(WindowLoader, sampler, shard=self._shard), position
