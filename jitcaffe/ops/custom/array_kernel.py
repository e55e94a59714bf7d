"""A user's function of NumPy arrays as a kernel. Its parameter names select the operands and attributes it receives."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numba.core.errors import NumbaError
from numpy.typing import DTypeLike

from jitcaffe.blob import Shape, check_float_dtype
from jitcaffe.errors import DefinitionError, KernelError, format_suggestion
from jitcaffe.kernels.descriptors.layout import ChannelView, get_channels_last_layout
from jitcaffe.kernels.runtime.arrays import Array, Arrays, map_arrays
from jitcaffe.kernels.runtime.memory import Pointer, wrap_array
from jitcaffe.kernels.runtime.steps import PythonStep, Step
from jitcaffe.ops.base import LoweringContext, OpFunction
from jitcaffe.ops.custom.implementation import Implementation

# A kernel that has no parameter for one of these attributes supports only this value of it.
_DEFAULT_ATTRIBUTES = {
    "stride": 1,
    "pad": 0,
    "dilation": 1,
    "groups": 1,
    "axis": 1,
    "transposed": False,
    "negative_slope": 0,
    "shows_choices": False,
}
_NEVER_CHANNELS_LAST = {"w", "dw"}
# `lab.samples` has convolutions with these numbers of spatial axes.
_CHECKED_SPATIAL_AXES = {1, 2, 3}


def is_cuda_kernel(function: object) -> bool:
    """Whether `function` is a `@cuda.jit` kernel. Duck typing avoids importing numba.cuda, and covers its simulator."""
    return hasattr(function, "forall")


def flatten_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the `windows` attribute by `kernel_size`, `stride`, `pad` and `dilation`, each a per-axis tuple."""
    flattened = dict(attributes)
    if "windows" in flattened:
        windows = flattened.pop("windows")
        for name, field in ("kernel_size", "size"), ("stride", "stride"), ("pad", "pad"), ("dilation", "dilation"):
            flattened[name] = tuple(getattr(window, field) for window in windows)
    return flattened


def get_parameter_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(getattr(function, "py_func", function)).parameters.values()
    if any(
        parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD) for parameter in parameters
    ):
        raise DefinitionError(f"{function.__name__} must name each of its parameters, and take them by position")
    return [parameter.name for parameter in parameters]


def _to_numpy(argument: Any) -> Any:
    return map_arrays(argument, lambda array: array.start.view(math.prod(array.shape)).reshape(array.shape))


class ArrayKernel(Implementation):
    """`function` takes any of the pass's operands and attributes by name, and so do these optional callbacks.

    `supports` receives shapes instead of arrays, and returns whether the kernel can run.

    `pack` receives the weights `w` and attributes, and returns the array that the kernel receives as `w`.

    `spatial_axes` lists the numbers of spatial axes for which a kernel with a `kernel_size` is checked and may run.
    """

    device = "cpu"

    def __init__(
        self,
        replaced: OpFunction,
        function: Callable[..., Any],
        *,
        layout: str = "caffe",
        supports: Callable[..., bool] | None = None,
        pack: Callable[..., np.ndarray] | None = None,
        dtypes: Iterable[DTypeLike] = (np.float32, np.float64),
        slack: float = 1,
        spatial_axes: Iterable[int] = (2,),
    ) -> None:
        super().__init__(replaced, function.__name__, self._lower, self._get_unsupported_reason, slack)
        self.function = function
        self.dtypes = [check_float_dtype(dtype) for dtype in dtypes]
        self._parameter_names = get_parameter_names(function)
        self._supports = supports
        self._pack = pack
        self._spatial_axes = sorted(set(spatial_axes)) if isinstance(spatial_axes, Iterable) else []
        self._is_channels_last = layout == "channels_last"
        self.accumulated = replaced.op.accumulated.intersection(replaced.writes)
        if self.device == "cpu" and is_cuda_kernel(function):
            raise DefinitionError(f"{self} is a @cuda.jit kernel, so it must be declared with device='cuda'")
        if layout not in ("caffe", "channels_last"):
            raise DefinitionError(f"{self}: the layout must be 'caffe' or 'channels_last', not {layout!r}")
        if not self._spatial_axes or not _CHECKED_SPATIAL_AXES.issuperset(self._spatial_axes):
            expected = f"a list of numbers from {sorted(_CHECKED_SPATIAL_AXES)}, which are those that check covers"
            raise DefinitionError(f"{self}: spatial_axes must be {expected}, got {spatial_axes!r}")
        if not set(self._parameter_names).intersection(replaced.writes):
            raise DefinitionError(f"{self} must have a parameter for its output, {' or '.join(replaced.writes)}")
        if pack and not ("w" in replaced.reads and "w" in self._parameter_names):
            raise DefinitionError(f"{self} reads no weights `w`, so there is nothing to pack")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def can_write(self, output: str) -> bool:
        return output.partition("[")[0] in self._parameter_names

    def _get_unsupported_reason(
        self, shapes: Mapping[str, Shape], attributes: Mapping[str, Any], dtype: np.dtype
    ) -> str | None:
        attributes = flatten_attributes(attributes)
        self._check_parameter_names(
            self._parameter_names, [*self.replaced_function.reads, *self.replaced_function.writes, *attributes]
        )
        if dtype not in self.dtypes:
            return f"it is not declared for {dtype}"
        if "kernel_size" in attributes and (axis_count := len(attributes["kernel_size"])) not in self._spatial_axes:
            return f"it is declared with spatial_axes={self._spatial_axes}, but the layer has {axis_count} spatial axes"
        if self._is_channels_last and attributes.get("axis", 1) != 1:
            return "channels-last arrays need the channels on axis 1"
        predicate_names = get_parameter_names(self._supports) if self._supports else []
        for name in attributes.keys() & _DEFAULT_ATTRIBUTES.keys() - {*self._parameter_names, *predicate_names}:
            if np.any(np.not_equal(attributes[name], _DEFAULT_ATTRIBUTES[name])):
                return f"it has no parameter for {name}, which is {attributes[name]} here"
        if self.replaced_function.is_forward:
            for name in self.replaced_function.reads:
                if name in shapes and name not in self._parameter_names:
                    return f"it has no parameter for {name}, which is given here"
        if self._supports:
            op = self.replaced_function.op
            operand_shapes = {
                prefix + name: shapes.get(name) for name in (*op.inputs, *op.outputs) for prefix in ("", "d")
            }
            arguments = operand_shapes | attributes
            if not self._supports(*self._select_arguments(predicate_names, arguments)):
                return f"it does not support {', '.join(f'{name}={arguments[name]}' for name in predicate_names)}"
        return None

    def _check_parameter_names(self, names: Iterable[str], known_names: list[str]) -> None:
        for name in names:
            if name not in known_names:
                known_list = ", ".join(known_names)
                raise KernelError(
                    f"{self} asks for '{name}', but there are only {known_list}{format_suggestion(name, known_names)}"
                )

    def _select_arguments(self, names: list[str], values: Mapping[str, Any]) -> list[Any]:
        self._check_parameter_names(names, list(values))
        return [values[name] for name in names]

    def _lower(self, context: LoweringContext) -> list[Step]:
        steps = list[Step]()
        for name in self.accumulated:
            if name in self._parameter_names and name in context.shapes and context.has_operand(name):
                steps += context.backend.fill_strided(
                    self._get_operand(context, name).start, [(context.count(name), 1)]
                )
        return steps + self.lower_accumulating(context)

    def lower_accumulating(self, context: LoweringContext) -> list[Step]:
        if unsupported_reason := self._get_unsupported_reason(context.shapes, context.attributes, context.dtype):
            raise KernelError(f"{self} cannot run: {unsupported_reason}")
        for name in context.shapes:
            if (
                name.partition("[")[0] in self.replaced_function.writes
                and context.has_operand(name)
                and not self.can_write(name)
            ):
                raise KernelError(f"{self} cannot run: it has no parameter for the output {name}, which is needed")
        values = flatten_attributes(context.attributes)
        values |= {name: context.dtype.type(value) for name, value in values.items() if isinstance(value, float)}
        if self._pack:
            values["w"] = self._get_packed_weights(self._pack, context, dict(values))
        values |= {name: self._get_operand(context, name) for name in self._parameter_names if name not in values}
        return [self._create_step(values)]

    def _create_step(self, values: Mapping[str, Any]) -> Any:
        """`values` holds the attributes, and the operands that the function has parameters for."""
        return PythonStep(self._call_function, (self.function, *(values[name] for name in self._parameter_names)))

    def _get_operand(self, context: LoweringContext, name: str) -> Any:
        if items := context.items(name):
            return Arrays(self._get_operand(context, item) for item in items)
        is_output = name.partition("[")[0] in self.replaced_function.writes
        if not (name in context.shapes if is_output else context.has_operand(name)):
            if name == "bias" and "w" in self.replaced_function.reads:  # zeros, so that kernels need no special case
                output_channels = context.shapes["y"][context.attributes["axis"]]
                return Array(wrap_array(np.zeros(output_channels, context.dtype)), (output_channels,))
            return None
        shape = context.shapes[name]
        layout = None
        if self._is_channels_last and len(shape) > 2 and name not in _NEVER_CHANNELS_LAST:
            layout = get_channels_last_layout(shape)
            shape = (shape[0], *shape[2:], shape[1])
        if self.replaced_function.is_elementwise and not isinstance(context.attributes.get("view"), ChannelView):
            shape = (math.prod(shape),)
        return Array(context.output(name, layout) if is_output else context.input(name, layout), shape, is_output)

    def _get_packed_weights(
        self, pack: Callable[..., np.ndarray], context: LoweringContext, attributes: dict[str, Any]
    ) -> Array:
        def pack_weights(weights: np.ndarray) -> np.ndarray:
            return self._call_function(
                pack, *self._select_arguments(get_parameter_names(pack), attributes | {"w": weights})
            )

        sample = pack_weights(np.ones(context.shapes["w"], context.dtype))
        if not isinstance(sample, np.ndarray) or sample.dtype != context.dtype:
            raise KernelError(f"{self}: pack must return an array of the weights' dtype, {context.dtype}")
        shape = sample.shape

        def store_packed_weights(dst: Array, weights: Array) -> None:
            result = pack_weights(_to_numpy(weights))
            if result.shape != shape:
                raise KernelError(
                    f"{self}: pack must always return the same shape, got {shape} and then {result.shape}"
                )
            _to_numpy(dst)[...] = result

        def create_packing_steps(dst: Pointer, src: Pointer) -> list[Step]:
            return [PythonStep(store_packed_weights, (Array(dst, shape), Array(src, context.shapes["w"])))]

        return Array(
            context.get_packed_weights("w", (self, *attributes.items()), sample.size, create_packing_steps), shape
        )

    def _call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*map(_to_numpy, arguments))
        except NumbaError as error:
            raise KernelError(f"{self} does not compile for these arguments: {error}") from error
