"""Timing of a net's layers and kernels, for `jitcaffe time`, `jitcaffe.dnn` and `jitcaffe.lab`."""

from jitcaffe.profiling.layers import time_fused_layers, time_layer_ranges
from jitcaffe.profiling.segments import Direction, SegmentTiming, time_segments

__all__ = ["Direction", "SegmentTiming", "time_fused_layers", "time_layer_ranges", "time_segments"]
