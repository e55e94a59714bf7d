"""The Python layer: a user's class, named in the net's definition."""

import importlib

import numpy as np

from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.layer_types.forks.rcnn import Proposal, convert_to_built_in_proposal, is_python_proposal
from jitcaffe.layer_types.layer import Layer
from jitcaffe.layer_types.registry import register_layer
from jitcaffe.proto.caffe_pb2 import LayerParameter


@register_layer("Python")
def create_python_layer(param: LayerParameter, dtype: np.dtype) -> Layer:
    """An instance of the class that `python_param` names.

    Exceptions from the user's code propagate unchanged.
    """
    module_name = param.python_param.module
    class_name = param.python_param.layer
    if not module_name or not class_name:
        raise DefinitionError("python_param needs both module and layer")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        if not is_python_proposal(param):
            raise
        if not _is_module_absent(module_name, error):
            error.add_note(f'To use the built-in layer in place of {module_name}, set type: "Proposal".')
            raise
        return Proposal(convert_to_built_in_proposal(param), dtype)
    layer_class = getattr(module, class_name, None)
    if not (isinstance(layer_class, type) and issubclass(layer_class, Layer)):
        hint = format_suggestion(class_name, vars(module)) if layer_class is None else ""
        raise DefinitionError(f"module '{module_name}' has no subclass of caffe.Layer called '{class_name}'{hint}")
    layer = layer_class(param)
    layer.dtype = layer.blobs.dtype = dtype
    layer.param_str = layer.param_str_ = param.python_param.param_str
    return layer


def _is_module_absent(module_name: str, error: Exception) -> bool:
    """Whether `error` is about the module itself or a package above it, and not about something that it imports."""
    return isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
