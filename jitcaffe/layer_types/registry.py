"""The registry of layer factories, keyed by type name."""

import importlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from jitcaffe.errors import DefinitionError, format_suggestion
from jitcaffe.layer_types.layer import Layer
from jitcaffe.proto import caffe_pb2

LayerFactory = Callable[[caffe_pb2.LayerParameter, np.dtype], Layer]
F = TypeVar("F", bound=LayerFactory)

factories: dict[str, LayerFactory] = {}
# Forks' variants of Caffe's types, each with a predicate that tells whether a definition selects it.
variants: dict[str, tuple[Callable[[caffe_pb2.LayerParameter], bool], LayerFactory]] = {}
_fork_factories: set[LayerFactory] = set()
# The built-in types that are registered on first use, each with its module in this package.
_LAZY_MODULES = {
    "Data": "database_data",
    "HDF5Data": "hdf5_data",
    "HDF5Output": "hdf5_output",
    "ImageData": "image_data",
    "WindowData": "window_data",
}


def _import_lazy_type(type_name: str) -> None:
    if type_name in _LAZY_MODULES:
        importlib.import_module(f"{__package__}.{_LAZY_MODULES[type_name]}")


def register_layer(type_name: str) -> Callable[[F], F]:
    """Return a class decorator that makes a layer available to every net as `type: "<type_name>"`.

    It may replace a fork's layer, because forks use the same type names for different layers.
    """

    def register(factory: F) -> F:
        _import_lazy_type(type_name)  # so that it cannot be replaced before its first use
        if type_name in factories and factories[type_name] not in _fork_factories:
            raise DefinitionError(f"layer type '{type_name}' is already registered")
        factories[type_name] = factory
        return factory

    return register


def register_fork_layer(type_name: str) -> Callable[[F], F]:
    """Like `register_layer`, but a later registration of `type_name` may replace this one."""

    def register(factory: F) -> F:
        _fork_factories.add(factory)
        return register_layer(type_name)(factory)

    return register


def is_built_in(factory: LayerFactory) -> bool:
    """Whether `factory` is a type or a variant that this package registers."""
    is_registered = factory in factories.values() or any(factory is variant for _, variant in variants.values())
    return (is_registered or factory in _fork_factories) and factory.__module__.startswith(f"{__package__}.")


def register_variant(type_name: str, is_selected: Callable[[caffe_pb2.LayerParameter], bool]) -> Callable[[F], F]:
    def register(factory: F) -> F:
        variants[type_name] = is_selected, factory
        return factory

    return register


def layer_type_list() -> list[str]:
    return sorted({*factories, *_LAZY_MODULES})


def get_factory(type_name: str) -> LayerFactory:
    _import_lazy_type(type_name)
    if type_name not in factories:
        raise DefinitionError(f"unknown layer type '{type_name}'{format_suggestion(type_name, layer_type_list())}")
    return factories[type_name]


def create_layer(param: caffe_pb2.LayerParameter, dtype: np.dtype) -> Layer:
    if param.type in variants:
        is_selected, create_variant = variants[param.type]
        if is_selected(param):
            return create_variant(param, dtype)
    return get_factory(param.type)(param, dtype)
