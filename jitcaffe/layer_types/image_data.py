"""The ImageData layer: image files named in a list."""

from jitcaffe.data.batches import ImageBatchLoader
from jitcaffe.data.image_list import ImageListCursor, ImageReader
from jitcaffe.data.listings import read_image_list
from jitcaffe.data.position import DataPosition
from jitcaffe.data.transformer import Transformer
from jitcaffe.errors import DefinitionError
from jitcaffe.formats.upgrade_v0 import TRANSFORM_FIELDS
from jitcaffe.layer_types.ignored_fields import find_ignored_color_fields, find_misplaced_fields
from jitcaffe.layer_types.prefetching import BatchLoader, LoaderFactory, PrefetchingLayer, get_source_param
from jitcaffe.layer_types.registry import register_layer


@register_layer("ImageData")
class ImageData(PrefetchingLayer):
    """Batches of image files from a list."""

    def open_source(self, transformer: Transformer, position: DataPosition) -> tuple[LoaderFactory, DataPosition]:
        param = get_source_param(self.param, "image_data_param")
        self.report_ignored_fields(find_misplaced_fields(self.param, "image_data_param", TRANSFORM_FIELDS))
        channel_count = 3 if param.is_color else 1
        reason = "it reads is_color in image_data_param"
        self.report_ignored_fields(find_ignored_color_fields(self.param.transform_param, channel_count, reason))
        if bool(param.new_height) != bool(param.new_width):
            raise DefinitionError("new_height and new_width must be specified together")
        entries = read_image_list(param.source)
        shard = self._shard
        position = position._replace(offset=position.draw_initial_skip(param.rand_skip))
        reader = ImageReader(param, ImageListCursor(entries, param.shuffle, position, shard).peek_entry(0))

        def create_loader(start: DataPosition) -> BatchLoader:
            cursor = ImageListCursor(entries, param.shuffle, start, shard)
            return ImageBatchLoader(reader, cursor, param.batch_size, transformer, shard)

        return create_loader, position
