"""Training diagnostics: the `debug_info` log lines, and the location of the first non-finite value."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from jitcaffe.logs import logger
from jitcaffe.net import Net, get_executor, get_graph
from jitcaffe.net.graph import LayerNode


def describe_first_non_finite(net: Net, with_activations: bool = True) -> str | None:
    """Names the first layer that holds NaN or infinity, and where."""
    nodes = get_graph(net).nodes
    for node in nodes:
        candidates = [(f"parameter {index}", blob) for index, blob in enumerate(node.layer.blobs)]
        # An in-place top has been checked with the layer that first produced it.
        tops = zip(node.top_ids, node.tops, strict=True) if with_activations else ()
        candidates += [
            (f"top '{get_graph(net).blob_names[index]}'", blob) for index, blob in tops if blob not in node.bottoms
        ]
        for description, blob in candidates:
            if not np.isfinite(blob.read()).all():
                in_place_layers = [
                    f"'{other.param.name}'" for other in nodes if blob in other.tops and other is not node
                ]
                rewritten = f" (as changed in place by {', '.join(in_place_layers)})" if in_place_layers else ""
                return f"{node.label}: its {description}{rewritten} holds NaN or infinity"
    return None


@contextmanager
def log_debug_info(net: Net) -> Iterator[None]:
    """Log the mean magnitude of every blob as the passes in this block reach it."""
    nodes = get_graph(net).nodes
    names = get_graph(net).blob_names

    def after_forward(index: int) -> None:
        node = nodes[index]
        for blob_id, top in zip(node.top_ids, node.tops, strict=True):
            _log_mean_magnitude("Forward", node, f"top blob {names[blob_id]} data", top.read())
        for position, blob in enumerate(node.layer.blobs):
            name = node.param.param[position].name if position < len(node.param.param) else ""
            _log_mean_magnitude("Forward", node, f"param blob {name or position} data", blob.read())

    def after_backward(index: int) -> None:
        node = nodes[index]
        for blob_id, bottom, is_needed in zip(node.bottom_ids, node.bottoms, node.bottom_needs, strict=True):
            if is_needed and node.runs_backward:
                _log_mean_magnitude("Backward", node, f"bottom blob {names[blob_id]} diff", bottom.read_diff())
        for position, (blob, is_needed) in enumerate(zip(node.layer.blobs, node.parameter_needs, strict=False)):
            if is_needed and node.runs_backward:
                _log_mean_magnitude("Backward", node, f"param blob {position} diff", blob.read_diff())
        if index == 0:
            _log_norms(net)

    hooks = {"after forward": after_forward, "after backward": after_backward}
    for event, hook in hooks.items():
        get_executor(net).add_hook(event, hook)
    try:
        yield
    finally:
        for event, hook in hooks.items():
            get_executor(net).remove_hook(event, hook)


def _log_mean_magnitude(direction: str, node: LayerNode, description: str, values: np.ndarray) -> None:
    mean = np.abs(values).sum(dtype=np.float64) / max(values.size, 1)
    logger.info("    [%s] Layer %s, %s: %g", direction, node.param.name, description, mean)


def _log_norms(net: Net) -> None:
    blobs = [learnable.blob for learnable in get_graph(net).learnables]
    sides = [blob.read() for blob in blobs], [blob.read_diff() for blob in blobs]
    l1 = [sum(np.abs(values).sum(dtype=np.float64) for values in side) for side in sides]
    l2 = [np.sqrt(sum(np.square(values, dtype=np.float64).sum() for values in side)) for side in sides]
    logger.info("    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)", *l1, *l2)
