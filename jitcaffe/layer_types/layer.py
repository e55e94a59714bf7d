"""The contract between a net and its layers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitcaffe import ops
from jitcaffe.blob import Blob
from jitcaffe.devices import get_backend
from jitcaffe.errors import ShapeError
from jitcaffe.layer_types.fillers import fill_blob
from jitcaffe.net_guard import NetGuard
from jitcaffe.ops.base import Op
from jitcaffe.plan.cache import Plan, PlanCache
from jitcaffe.plan.saved_operands import Overwrite, find_overwritten_operands
from jitcaffe.plan.trace import GradientFlags, LayerTrace, OpCall, SavedOperand
from jitcaffe.proto import caffe_pb2

Blobs = Sequence[Blob]


class BlobCountRange(NamedTuple):
    """The allowed number of a layer's bottoms or tops, with inclusive bounds."""

    minimum: int
    maximum: float

    def __str__(self) -> str:
        if self.minimum == self.maximum:
            return str(self.minimum)
        if self.maximum == math.inf:
            return f"at least {self.minimum}"
        return f"{self.minimum} to {self.maximum}"


def exactly(count: int) -> BlobCountRange:
    return BlobCountRange(count, count)


def between(min_count: int, max_count: int) -> BlobCountRange:
    return BlobCountRange(min_count, max_count)


def at_least(count: int) -> BlobCountRange:
    return BlobCountRange(count, math.inf)


class BlobList(list[Blob]):
    """A layer's parameter blobs."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def add_blob(self, *shape: int) -> None:
        self.append(Blob(shape, self.dtype))


class Layer:
    """Base class of all layers. `reshape` sets the top shapes and declares the layer's ops with `apply`.

    A subclass may instead override `forward` and `backward`, and use its blobs' arrays as a pycaffe layer does.
    """

    param_str: str  # set for Python layers only
    param_str_: str  # the name of `param_str` in Faster R-CNN's layers

    bottoms: ClassVar[BlobCountRange] = at_least(0)
    tops: ClassVar[BlobCountRange] = at_least(0)
    has_top_per_bottom: ClassVar[bool] = False
    is_loss: ClassVar[bool] = False  # the first top has a default loss weight of 1, and may be unnamed
    keeps_statistics: ClassVar[bool] = False  # the parameters are running statistics, which solvers must not update
    label_bottoms: ClassVar[tuple[int, ...]] = ()  # indices of the bottoms with no gradient, even under force_backward

    _apply_kernel_overrides: Callable[[OpCall], OpCall] | None = None
    _traced_at = -1
    _net_guard: NetGuard | None = None  # of the owning net
    _later_overwrites: Mapping[Blob, Overwrite] = {}  # in-place writes to the bottoms and tops by later layers

    def __init__(self, param: caffe_pb2.LayerParameter, dtype: DTypeLike = np.float32) -> None:
        self.param = param
        self.type = param.type
        self.phase = param.phase
        self.dtype = np.dtype(dtype)
        self.blobs = BlobList(self.dtype)
        self.__trace = LayerTrace()
        self.__hidden_blobs: dict[str, Blob] = {}
        self.__planner: PlanCache | None = None

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Validate `self.param` and create the parameters. Called once, before the first `reshape`."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Set the top shapes and declare the ops. Called again whenever a shape has changed."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        # A net reshapes the layer just before this call; a direct caller may not have.
        trace = self.__trace
        is_current = trace.label and trace.bottoms is bottom and self._traced_at == Blob.last_change
        if not is_current:
            trace = trace_layer(self, bottom, top)
        self.__get_plan(trace).get_forward_program()()

    def backward(self, top: Blobs, propagate_down: Sequence[bool], bottom: Blobs) -> None:
        if self.__trace.op_calls:
            gradient_mask = tuple(propagate_down), (True,) * len(self.blobs)
            self.__get_plan(self.__trace).get_backward_program((gradient_mask,), False)()

    def apply(self, op: Op, **arguments: Any) -> None:
        """Declare an op. Operands are blobs, lists of blobs or None; all other `arguments` are hashable attributes."""
        self.__trace.op_calls.append(OpCall.from_arguments(op, arguments))

    def hidden(self, name: str, shape: Iterable[int]) -> Blob:
        """Return the intermediate blob `name`, reshaped to `shape`. It gets storage only if a later pass reads it."""
        if name not in self.__hidden_blobs:
            self.__hidden_blobs[name] = Blob((0,), self.dtype, guard=self._net_guard)
        self.__hidden_blobs[name].reshape(tuple(shape))
        return self.__hidden_blobs[name]

    def preserved(self, name: str, blob: Blob) -> Blob:
        """Declare a copy of `blob` into the hidden blob `name`, which stays valid after `blob` is overwritten."""
        saved = self.hidden(name, blob.shape)
        self.apply(ops.copy, x=blob, y=saved)
        return saved

    def parameter(self, index: int, shape: Iterable[int], filler: caffe_pb2.FillerParameter | float = 0) -> Blob:
        """Return parameter `index`. It is created with `filler` unless the layer's definition already contains it."""
        shape = tuple(shape)
        if index == len(self.blobs):
            self.blobs.add_blob(*shape)
            is_constant_fill = isinstance(filler, int | float)
            fill_blob(
                self.blobs[index], caffe_pb2.FillerParameter(value=filler) if is_constant_fill else filler, lazily=True
            )
        actual_shape = self.blobs[index].shape
        legacy_shape = (1,) * (4 - len(shape)) + shape
        if actual_shape not in (shape, legacy_shape):
            raise ShapeError(f"parameter {index} has shape {actual_shape}, but the layer needs {shape}")
        self.blobs[index].reshape(shape)
        return self.blobs[index]

    def __get_plan(self, trace: LayerTrace) -> Plan:
        """Return the plan of this layer alone, whose backward pass can compute any gradient."""
        gradient_mask = (True,) * len(trace.bottoms), (True,) * len(trace.parameters)
        save_overwritten_operands(self, trace, gradient_mask)
        self.__planner = self.__planner or PlanCache(self.dtype, is_training=self.phase == caffe_pb2.TRAIN)
        return self.__planner.plan(get_backend(), [trace])

    def _restore_trace(self, trace: LayerTrace) -> None:
        self.__trace = trace

    def _get_trace(self) -> LayerTrace:
        return self.__trace

    def _start_trace(self, bottom: Blobs, top: Blobs, label: str) -> LayerTrace:
        self.__trace = LayerTrace(bottom, top, self.blobs, label)
        return self.__trace


def trace_layer(layer: Layer, bottom: Blobs, top: Blobs, label: str = "") -> LayerTrace:
    """Call `layer.reshape`, and return the trace of the ops that it declares."""
    trace = layer._start_trace(bottom, top, label)
    layer.reshape(bottom, top)
    layer._traced_at = Blob.last_change
    if layer._apply_kernel_overrides:
        trace.op_calls[:] = map(layer._apply_kernel_overrides, trace.op_calls)
    return trace


def save_overwritten_operands(layer: Layer, trace: LayerTrace, gradient_mask: GradientFlags) -> None:
    """Make `trace` save each operand that an in-place op overwrites and a gradient in `gradient_mask` reads."""
    for index, name, source_name in find_overwritten_operands(trace, gradient_mask, layer._later_overwrites):
        blob = layer.hidden(f"saved {source_name} of op {index}", trace.op_calls[index].shapes[source_name])
        trace.saved_operands.setdefault(index, {})[name] = SavedOperand(source_name, blob)


def get_output_array(blob: Blob, shape: tuple[int, ...]) -> np.ndarray:
    """Reshape `blob` and return its data array for the caller to overwrite, which avoids `blob.write`'s copy."""
    blob.reshape(shape)
    return blob.data_storage.write()[: blob.count].reshape(shape)


def is_python_layer(layer: Layer) -> bool:
    """Whether `layer` overrides `forward` or `backward`, and so runs outside the net's plan."""
    return type(layer).forward is not Layer.forward or type(layer).backward is not Layer.backward
