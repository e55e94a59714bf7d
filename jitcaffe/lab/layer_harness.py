"""Runs one layer in its own net, with reloadable inputs and NaN-initialized outputs."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitcaffe import random_state
from jitcaffe.blob import Shape
from jitcaffe.kernels.descriptors.layout import ChannelView, get_channels_last_layout
from jitcaffe.net import Net
from jitcaffe.proto.caffe_pb2 import TRAIN, LayerParameter, NetParameter
from jitcaffe.storage import Storage


def fill_with_nan(storage: Storage) -> None:
    """Fill both layouts of `storage` with NaN, which exposes any element that a pass fails to write."""
    storage.write()[:] = storage.pointer(ChannelView(1, 1, 1))[:] = np.nan


def write_in_layout(storage: Storage, values: np.ndarray, is_channels_last: bool) -> None:
    """Write `values`. With `is_channels_last`, only that layout holds them, as after a convolution."""
    storage.write()[: values.size] = values.ravel()
    if is_channels_last and (layout := get_channels_last_layout(values.shape)):
        storage.ensure_layout(layout)
        storage.overwrite(layout)
        storage.pointer(None)[:] = np.nan


def round_to_float32(values: ArrayLike) -> np.ndarray:
    """Return `values` as float64, rounded so that float32 represents them exactly."""
    return np.asarray(values, np.float32).astype(np.float64)


class LayerHarness:
    """`inputs` are the values of the bottoms and then of the parameters. `variables` index those with a gradient."""

    def __init__(
        self,
        layer: LayerParameter,
        bottoms: Sequence[np.ndarray],
        tops: int,
        *,
        draw_parameter: Callable[[Shape], np.ndarray],
        phase: int = TRAIN,
        dtype: DTypeLike = np.float64,
        in_place: bool = False,
        is_channels_last: bool = False,
        optimise: bool = True,
        constant_bottoms: Collection[int] = (),
        constant_parameters: Collection[int] = (),
        constant_tops: Collection[int] = (),
    ) -> None:
        self.is_channels_last = is_channels_last
        self.dtype = np.dtype(dtype)
        self._constant_tops = constant_tops
        bottom_names = [f"x{i}" for i in range(len(bottoms))]
        top_names = [f"y{i}" for i in range(tops)]
        if in_place:
            top_names[:1] = bottom_names[:1]
        param = NetParameter(force_backward=True)
        for name, values in zip(bottom_names, bottoms, strict=True):
            param.layer.add(name=name, type="Input", top=[name]).input_param.shape.add(dim=values.shape)
        param.layer.append(layer)
        param.layer[-1].bottom[:] = bottom_names
        param.layer[-1].top[:] = top_names
        with random_state.use_temporary_seed(1):
            self.net = Net(param, phase, dtype=dtype, optimise=optimise)
        self.layer = self.net.layers[-1]
        self.bottoms = [self.net.blobs[name] for name in bottom_names]
        self.tops = [self.net.blobs[name] for name in top_names]
        self.input_blobs = [*self.bottoms, *self.layer.blobs]
        self.inputs = [
            *map(round_to_float32, bottoms),
            *(round_to_float32(draw_parameter(blob.shape)) for blob in self.layer.blobs),
        ]
        constant_indices = [
            index for index in (*type(self.layer).label_bottoms, *constant_bottoms) if index < len(bottoms)
        ]
        constant_indices += [len(bottoms) + index for index in constant_parameters]
        candidate_count = len(self.bottoms) if type(self.layer).keeps_statistics else len(self.inputs)
        self.variables = [index for index in range(candidate_count) if index not in constant_indices]

    def load(self, inputs: Sequence[np.ndarray]) -> None:
        for top in self.tops:
            fill_with_nan(top.data_storage)
        for index, (blob, values) in enumerate(zip(self.input_blobs, inputs, strict=True)):
            blob.reshape(values.shape)
            write_in_layout(blob.data_storage, values, self.is_channels_last and index < len(self.bottoms))

    def forward(self, inputs: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
        """Run the forward pass and return copies of the tops. A random layer gets the same seed each time."""
        self.load(inputs or self.inputs)
        with random_state.use_temporary_seed(1):
            self.net.forward()
        return [top.read().copy() for top in self.tops]

    def top_diffs(self) -> list[np.ndarray]:
        generator = np.random.default_rng(2)
        diffs = [
            round_to_float32(generator.uniform(0.5, 1.5, top.shape) * generator.choice([-1, 1], top.shape))
            for top in self.tops
        ]
        return [diff * (index not in self._constant_tops) for index, diff in enumerate(diffs)]

    def backward(self, start: float = 0.25) -> list[np.ndarray]:
        """Return the gradient of each variable. Bottom diffs start as NaN, and parameter diffs as `start`."""
        for blob in self.bottoms:
            fill_with_nan(blob.diff_storage)
        for blob in self.layer.blobs:
            blob.write_diff(start)
        for top, diff in zip(self.tops, self.top_diffs(), strict=True):
            write_in_layout(top.diff_storage, diff, self.is_channels_last)
        self.net.backward()
        return [self.input_blobs[i].read_diff() - start * (i >= len(self.bottoms)) for i in self.variables]
