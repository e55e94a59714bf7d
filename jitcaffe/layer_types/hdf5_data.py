"""The HDF5Data layer."""

from jitcaffe.data.hdf5_rows import Hdf5Rows
from jitcaffe.data.position import DataPosition
from jitcaffe.errors import DefinitionError
from jitcaffe.layer_types.data_layer import DataLayer
from jitcaffe.layer_types.layer import Blobs, at_least, get_output_array
from jitcaffe.layer_types.prefetching import get_source_param
from jitcaffe.layer_types.registry import register_layer


@register_layer("HDF5Data")
class HDF5Data(DataLayer):
    """Batches of rows from a list of HDF5 files.

    Each top reads the dataset with the top's name.
    """

    tops = at_least(1)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if self.param.HasField("transform_param"):
            raise DefinitionError("HDF5Data takes no transform_param; transform the files, or add a Scale layer")
        param = get_source_param(self.param, "hdf5_data_param")
        self.assign_shard()
        self._rows = Hdf5Rows(param.source, list(self.param.top), param.shuffle, self._shard)
        self.seek(DataPosition(self.draw_seed() if param.shuffle else 0))
        self._shapes = [(param.batch_size, *shape) for shape in self._rows.row_shapes]
        for blob, shape in zip(top, self._shapes, strict=True):
            blob.reshape(shape)

    def open_cursor(self, position: DataPosition) -> None:
        self._rows.seek(position)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.reseed_if_forked()
        self._rows.fill(list(map(get_output_array, top, self._shapes)))
        self._position = self._rows.position
