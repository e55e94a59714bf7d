"""Nets written in Python.

n = NetSpec()
n.data = layers.Input(shape=dict(dim=[1, 3, 32, 32]))
n.pool = layers.Pooling(n.data, pool=params.Pooling.MAX, kernel_size=2)
print(n.to_proto())
"""

from __future__ import annotations

import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message

from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.proto import caffe_pb2


class _UnknownNameError(KeyError, AttributeError):
    """pycaffe raises KeyError for a NetSpec's missing attribute; `hasattr`, `copy` and `pickle` need AttributeError."""


def param_name_dict() -> dict[str, str]:
    """Each layer type's parameter field, without its `_param`: {"InnerProduct": "inner_product", ...}."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.name.endswith("_param")
    }


_param_names = param_name_dict() | {
    "ConvolutionDepthwise": "convolution",
    "Deconvolution": "convolution",
    "DepthwiseConvolution": "convolution",
    "Im2col": "convolution",
    "LSTM": "recurrent",
    "RNN": "recurrent",
}


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a field from plain values: a dict fills a message, and a list, or a lone item, extends a repeated field."""
    field = getattr(proto, name)
    if isinstance(val, np.ndarray | np.generic):
        val = val.tolist()
    if hasattr(field, "extend"):
        for item in val if isinstance(val, list | tuple) else [val]:
            if isinstance(item, dict):
                _assign_fields(field.add(), item)
            else:
                field.append(item)
    elif isinstance(val, dict):
        _assign_fields(field, val)
    else:
        setattr(proto, name, os.fspath(val) if isinstance(val, os.PathLike) else val)


def _assign_fields(message: Message, values: dict[str, Any]) -> None:
    for name, value in values.items():
        assign_proto(message, name, value)


class Top:
    """Output `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn = fn
        self.n = n

    def to_proto(self) -> caffe_pb2.NetParameter:
        """The net that computes this top."""
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads, and its settings."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: dict[str, Any]) -> None:
        for index, source in enumerate(inputs):
            if not isinstance(source, Top):
                # Scripts and tests match this text, so it is pycaffe's.
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(source)})")
        self.type_name = type_name
        self.inputs = inputs
        self.ntop = params.pop("ntop", 1)
        self.in_place = params.pop("in_place", False)
        self.params = params
        self.tops = tuple(Top(self, index) for index in range(self.ntop))


class _NetWriter:
    """Converts Functions to layers in topological order. Unnamed ones get their type and a counter as a name."""

    def __init__(self, names: dict[Top | Function, str]) -> None:
        self._names = names
        self._counts: Counter[str] = Counter()
        self._layers: dict[Function, caffe_pb2.LayerParameter] = {}

    def write(self, outputs: Iterable[Top | Function]) -> caffe_pb2.NetParameter:
        # An explicit stack, since a net's depth can exceed Python's recursion limit.
        stack = [output.fn if isinstance(output, Top) else output for output in outputs][::-1]
        while stack:
            unwritten = [top.fn for top in stack[-1].inputs if top.fn not in self._layers]
            if unwritten:
                stack += reversed(unwritten)
            elif (function := stack.pop()) not in self._layers:
                self._layers[function] = self._create_layer(function)
        return caffe_pb2.NetParameter(layer=self._layers.values())

    def _get_or_assign_name(self, item: Top | Function, type_name: str) -> str:
        if item not in self._names:
            self._counts[type_name] += 1
            self._names[item] = f"{type_name}{self._counts[type_name]}"
        return self._names[item]

    def _create_layer(self, function: Function) -> caffe_pb2.LayerParameter:
        type_name = function.type_name
        bottoms = [self._layers[top.fn].top[top.n] for top in function.inputs]
        tops = bottoms if function.in_place else [self._get_or_assign_name(top, type_name) for top in function.tops]
        is_named_after_top = function.tops and function not in self._names
        name = self._get_or_assign_name(function.tops[0] if is_named_after_top else function, type_name)
        layer = caffe_pb2.LayerParameter(name=name, type=type_name, bottom=bottoms, top=tops)
        type_param = getattr(layer, f"{_param_names[type_name]}_param") if type_name in _param_names else layer
        messages_by_field = dict.fromkeys(layer.DESCRIPTOR.fields_by_name, layer)
        messages_by_field |= dict.fromkeys(type_param.DESCRIPTOR.fields_by_name, type_param)
        for key, value in function.params.items():
            if key not in messages_by_field:
                raise DefinitionError(
                    f"{type_name} layer '{name}' has no setting '{key}'{format_suggestion(key, messages_by_field)}"
                )
            try:
                assign_proto(messages_by_field[key], key, value)
            except (AttributeError, TypeError, ValueError) as error:
                raise DefinitionError(f"{type_name} layer '{name}' cannot take {key}={value!r}: {error}") from error
        return layer


def to_proto(*tops: Top) -> caffe_pb2.NetParameter:
    """The net that computes all these tops, with generated names."""
    return _NetWriter({}).write(tops)


class NetSpec:
    """Names tops, and their layers, by assignment: `n.conv1 = ...` or `n["conv1"] = ...`."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setattr__(self, name: str, value: Any) -> None:
        self.tops[name] = value

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("tops", ()):
            raise _UnknownNameError(name)
        return self.tops[name]

    __setitem__ = __setattr__
    __getitem__ = __getattr__

    def to_proto(self) -> caffe_pb2.NetParameter:
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise DefinitionError(f"'{name}' in a NetSpec must be one top of a layer, not a {type(top).__name__}")
        return _NetWriter({top: name for name, top in self.tops.items()}).write(self.tops.values())


class Layers:
    """`layers.Type(*bottoms, **settings)` gives the layer's top; with `ntop`, a tuple of them, or for 0 the layer."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def create_layer(*bottoms: Top, **params: Any) -> Any:
            function = Function(name, bottoms, params)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return create_layer


class Parameters:
    """The enum constants of each layer type's parameter message, such as `params.Pooling.MAX`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(caffe_pb2, f"{name}Parameter")


layers = Layers()
params = Parameters()
