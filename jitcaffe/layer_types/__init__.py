"""The layer contract, its registry, and Caffe's layers. Importing a module registers its types.

The families that read or write files are slow to import, so the registry imports them on first use.
"""

from jitcaffe.layer_types import (  # noqa: F401
    activations,
    channel_wise,
    dummy_data,
    eltwise,
    forks,
    linear,
    losses,
    memory_data,
    normalization,
    pooling,
    python,
    recurrent,
    reduction,
    regions,
    routing,
    selection,
    shaping,
)
from jitcaffe.layer_types.layer import Layer
from jitcaffe.layer_types.registry import create_layer, is_built_in, layer_type_list, register_layer

__all__ = ["Layer", "create_layer", "is_built_in", "layer_type_list", "register_layer"]
