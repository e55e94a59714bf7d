"""Times by layer: each layer in isolation, or its part of a fused pass."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jitcaffe.net import Net, get_graph
from jitcaffe.profiling.segments import time_call, time_segments


def time_layer_ranges(net: Net, layer_ranges: Sequence[tuple[int, int]]) -> np.ndarray:
    """Run one forward and one backward pass in `layer_ranges`, each a first and a last index.

    Returns the forward and the backward seconds of each range. Nothing is fused across ranges.
    """
    seconds = np.zeros((len(layer_ranges), 2))
    net.clear_param_diffs()
    for index, (first, last) in enumerate(layer_ranges):
        seconds[index, 0] = time_call(net._forward, first, last)
    for index, (first, last) in reversed(list(enumerate(layer_ranges))):
        seconds[index, 1] = time_call(net._backward, last, first)
    return seconds


def time_fused_layers(net: Net, last_layer: int) -> dict[str, float]:
    """The seconds by layer name of a forward pass up to index `last_layer`.

    A step that serves several layers counts for the first of them. Layers without a step are omitted.
    """
    names_by_label = {node.label: node.param.name for node in get_graph(net).nodes}
    seconds_by_name: dict[str, float] = defaultdict(float)
    for timing in time_segments(net, "forward", last_layer):
        if timing.program is None:
            seconds_by_name[timing.first_node.param.name] += timing.seconds
            continue
        for labels, seconds in zip(timing.program.labels, timing.step_seconds, strict=True):
            if labels:
                seconds_by_name[names_by_label[labels[0]]] += seconds
    return dict(seconds_by_name)
