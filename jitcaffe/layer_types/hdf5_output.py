"""The HDF5Output layer."""

from jitcaffe.data.hdf5_writer import Hdf5Writer
from jitcaffe.errors import DefinitionError, ShapeError
from jitcaffe.layer_types.layer import Blobs, Layer, exactly
from jitcaffe.layer_types.registry import register_layer


@register_layer("HDF5Output")
class HDF5Output(Layer):
    """Writes data and labels to an HDF5 file.

    The first forward pass creates the file, and keeps an existing one under a backup name. Later passes add rows.
    """

    bottoms = exactly(2)
    tops = exactly(0)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if not self.param.hdf5_output_param.file_name:
            raise DefinitionError("hdf5_output_param needs a file_name")
        self._writer = Hdf5Writer(self.param.hdf5_output_param.file_name)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        data, label = (blob.read().reshape(blob.shape + (1,) * (4 - len(blob.shape))) for blob in bottom)
        if len(data) != len(label):
            raise ShapeError(f"the data has {len(data)} rows, but the label has {len(label)}")
        self._writer.append({"data": data, "label": label})
