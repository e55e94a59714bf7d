"""The Data layer: Datums from an LMDB or a LevelDB."""

from jitcaffe.data.batches import ImageBatchLoader
from jitcaffe.data.database import Database
from jitcaffe.data.database_cursor import DatabaseCursor
from jitcaffe.data.datums import DatumReader
from jitcaffe.data.position import DataPosition
from jitcaffe.data.transformer import Transformer
from jitcaffe.formats.upgrade_v0 import TRANSFORM_FIELDS
from jitcaffe.layer_types.ignored_fields import find_ignored_color_fields, find_misplaced_fields
from jitcaffe.layer_types.layer import between
from jitcaffe.layer_types.prefetching import BatchLoader, LoaderFactory, PrefetchingLayer, get_source_param
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.proto import caffe_pb2


@register_layer("Data")
class Data(PrefetchingLayer):
    """Batches of Datums from an LMDB or a LevelDB."""

    tops = between(1, 2)

    def open_source(self, transformer: Transformer, position: DataPosition) -> tuple[LoaderFactory, DataPosition]:
        param = get_source_param(self.param, "data_param")
        transform_param = self.param.transform_param
        self.report_ignored_fields(find_misplaced_fields(self.param, "data_param", TRANSFORM_FIELDS))
        database = Database(param.source, caffe_pb2.DataParameter.DB.Name(param.backend))
        is_color = None  # keep the channel count of each encoded image
        if transform_param.force_gray:
            is_color = False
        elif transform_param.force_color or param.force_encoded_color:
            is_color = True
        reader = DatumReader(database, is_color)
        if not reader.is_encoded:
            channel_count = len(reader.first_image)
            reason = "its Datums are not encoded"
            self.report_ignored_fields(find_ignored_color_fields(transform_param, channel_count, reason))
        shard = self._shard

        def create_loader(start: DataPosition) -> BatchLoader:
            return ImageBatchLoader(
                reader, DatabaseCursor(database, start, shard), param.batch_size, transformer, shard
            )

        return create_loader, position.advance(position.draw_initial_skip(param.rand_skip))
