"""One convolution of a fused depthwise block."""

from typing import NamedTuple

from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import FilterView, WeightSource, Window


class FusedConvolution(NamedTuple):
    windows: tuple[Window, ...]
    filters: FilterView
    weights: WeightSource
    epilogue: Epilogue  # only the block's last convolution may have a residual
