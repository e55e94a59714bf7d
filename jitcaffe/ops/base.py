"""The definition of an op: named operands, a forward function, backward functions, and a NumPy reference."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jitcaffe.blob import Shape
from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.descriptors.geometry import ImageView
from jitcaffe.kernels.descriptors.layout import ChannelView, TensorView, get_channels_last_layout
from jitcaffe.kernels.descriptors.operands import MatrixView
from jitcaffe.kernels.runtime.memory import Pointer, get_null_pointer
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.ops.post_ops import NO_POST_OPS, Capability, PostOps

if TYPE_CHECKING:
    from jitcaffe.ops.custom.implementation import Implementation

# Given `dst` and `src`, returns the steps that pack `src` into `dst`.
PackFunction = Callable[[Pointer, Pointer], Sequence[Step]]
# Given an op's attributes, returns its element-wise formula and any scalar arguments derived from them.
FormulaSelector = Callable[[Mapping[str, Any]], tuple[Any, Mapping[str, Any]]]
F = TypeVar("F", bound=Callable[..., Any])

# The class of users' kernels for each device. Those classes import this module, so the package fills it in.
USER_KERNEL_TYPES: dict[str, Callable[..., "Implementation"]] = {}


class LoweringContext(ABC):
    """Supplies the operands of one graph node, in whichever layout the node's kernels request.

    The gradient of operand `x` is named `dx`. The items of a list operand are named `x[0]`, `x[1]` and so on.
    A layout of None means Caffe's order. With `allows_stride`, a view may be a channel slice of a wider array.
    """

    backend: Backend  # creates the steps
    dtype: np.dtype
    shapes: Mapping[str, Shape]  # of all the op's operands, including those that this function does not use
    attributes: Mapping[str, Any]
    post_ops: PostOps = NO_POST_OPS  # within the function's capabilities
    fused_contexts: Sequence["LoweringContext"] = ()  # of the nodes in a fused block

    @abstractmethod
    def has_operand(self, name: str) -> bool:
        """Whether the input `name` is present, or the output `name` is used."""

    @abstractmethod
    def get_layout(self, name: str) -> ChannelView | None:
        """The layout in which the input `name` can be read without a conversion."""

    @abstractmethod
    def is_constant(self, name: str) -> bool:
        """Whether the input `name` is expected to stay the same between runs."""

    @abstractmethod
    def get_packed_weights(self, name: str, key: Hashable, element_count: int, pack: PackFunction, /) -> Pointer:
        """A buffer of `element_count` elements that `pack` fills from the input `name` in Caffe's order.

        A constant input is packed only when it changes. `key` identifies the packed format.
        """

    @abstractmethod
    def resolve_input(self, name: str, layout: ChannelView | None, allows_stride: bool, /) -> TensorView:
        """A view for reading the input `name`."""

    @abstractmethod
    def resolve_output(self, name: str, layout: ChannelView | None, allows_stride: bool, /) -> TensorView:
        """A view for writing the output `name`."""

    def input(self, name: str, layout: ChannelView | None = None) -> Pointer:
        """The dense input `name`, or null if it is absent."""
        return self.resolve_input(name, layout, False).start if self.has_operand(name) else get_null_pointer(self.dtype)

    def output(self, name: str, layout: ChannelView | None = None) -> Pointer:
        """The dense output `name`, of which the steps must write every element. The graph does any accumulation."""
        return self.resolve_output(name, layout, False).start

    def get_optional_output(self, name: str, layout: ChannelView | None = None) -> Pointer:
        """As `output`, but null if the output is unused."""
        return self.output(name, layout) if self.has_operand(name) else get_null_pointer(self.dtype)

    def get_image_shape(self, name: str) -> Shape:
        """(batch, channels, at least two spatial sizes). The attribute `axis` is the channel axis, by default 1."""
        shape = self.shapes[name]
        axis = self.attributes.get("axis", 1)
        spatial_shape = shape[axis + 1 :]
        unit_axes = (1,) * (2 - len(spatial_shape))
        return (math.prod(shape[:axis]), shape[axis], *unit_axes, *spatial_shape)

    def get_input_image(self, name: str, may_be_strided: bool = True) -> ImageView:
        """The input `name` as a channels-last image."""
        shape = self.get_image_shape(name)
        start, _, row_stride = self.resolve_input(name, get_channels_last_layout(shape), may_be_strided)
        return ImageView.channels_last(start, shape, row_stride)

    def get_output_image(self, name: str, may_be_strided: bool = True) -> ImageView:
        """The output `name` as a channels-last image."""
        shape = self.get_image_shape(name)
        start, _, row_stride = self.resolve_output(name, get_channels_last_layout(shape), may_be_strided)
        return ImageView.channels_last(start, shape, row_stride)

    def get_input_rows(self, name: str, view: ChannelView) -> MatrixView:
        """The input `name` as a matrix with a row for each pixel of `view`, and a column for each channel."""
        start, _, row_stride = self.resolve_input(name, view.layout, True)
        return MatrixView(start, row_stride or view.channels)

    def get_output_rows(self, name: str, view: ChannelView) -> MatrixView:
        """The output `name`, arranged as by `get_input_rows`. Its pointer is null if it is unused."""
        if not self.has_operand(name):
            return MatrixView(get_null_pointer(self.dtype), view.channels)
        start, _, row_stride = self.resolve_output(name, view.layout, True)
        return MatrixView(start, row_stride or view.channels)

    def count(self, name: str) -> int:
        """The number of elements in the operand `name`."""
        return math.prod(self.shapes[name])

    def items(self, name: str) -> list[str]:
        """The names of the items of the list operand `name`."""
        return [item for item in self.shapes if item.startswith(name + "[")]


LowerFunction = Callable[[LoweringContext], Iterable[Step]]


@dataclass(eq=False)
class OpFunction:
    """An op's forward function or one of its backward functions, from the operands `reads` to `writes`.

    `lower` lowers it to kernel steps. It is called when a plan is compiled, and not for each batch.
    """

    op: "Op"
    name: str
    reads: list[str]
    writes: list[str]
    lower: LowerFunction
    is_elementwise: bool = False  # an output may alias an input
    is_pure: bool = True  # it may be recomputed or eliminated
    is_copy: bool = False  # the graph forwards the input value, and creates no node
    may_overwrite_residual: bool = False  # it supports a fused residual, even one that aliases its output
    is_bias_gradient: bool = False  # it only sums `dy`, and does none of the op's multiplications
    capabilities: Capability = Capability.NONE
    select_formula: FormulaSelector | None = None  # set if it is a single element-wise formula
    kernel: "Implementation | None" = None  # the kernel that a user has requested instead of the default

    def __repr__(self) -> str:
        return f"{self.op}.{'forward' if self.is_forward else self.writes[0]}"

    @property
    def is_forward(self) -> bool:
        return self.writes == self.op.outputs

    def has_capability(self, capability: Capability) -> bool:
        """A requested `kernel` has no capabilities, so nothing is fused into it."""
        return self.kernel is None and capability in self.capabilities

    def implementation(self, device: str = "cpu", **options: Any) -> Callable[[Callable[..., Any]], "Implementation"]:
        """A decorator that declares a function of arrays as a kernel for this op function. It changes no default.

        `options` are those of the class for `device` in `USER_KERNEL_TYPES`.
        """
        if device not in list(USER_KERNEL_TYPES):
            raise DefinitionError(f"a kernel's device must be 'cpu' or 'cuda', not {device!r}")
        return lambda function: USER_KERNEL_TYPES[device](self, function, **options)


class Op:
    """`inputs` and `outputs` are space-separated operand names. An op call may omit any operand."""

    forward: OpFunction
    # Takes float64 inputs and the attributes by keyword, and returns the output or a dictionary of outputs.
    reference: Callable[..., Any]

    def __init__(self, name: str, inputs: str, outputs: str = "y") -> None:
        self.name = name
        self.inputs = inputs.split()
        self.outputs = outputs.split()
        self.backward: list[OpFunction] = []
        self.accumulated = {"dw", "dbias"}  # as in Caffe, users' kernels add to these outputs
        self.named_kernels: list[Implementation] = []  # the built-in kernels that can be requested by name

    def __getattr__(self, gradient: str) -> OpFunction:
        """`ops.convolution.dw` is a copy of the backward function that writes `dw`, attributed to this op."""
        return replace(self.get_backward_function(gradient), op=self)  # several ops may share a function

    def __repr__(self) -> str:
        return f"ops.{self.name}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Op":
        """Ops are compared by identity, so a copied net shares them."""
        return self

    def get_backward_function(self, gradient: str) -> OpFunction:
        """The function that writes `gradient`. Graph nodes hold this same object, so `is` can match them."""
        fields = vars(self)  # empty while `copy.copy` probes a new instance
        functions = fields.get("backward", ())
        for function in functions:
            if gradient in function.writes:
                return function
        names = ", ".join(["forward", *(function.writes[0] for function in functions)])
        raise AttributeError(f"ops.{fields.get('name')} has no '{gradient}'; its passes are {names}")

    def register_forward(
        self, is_elementwise: bool = False, is_pure: bool = True, capabilities: Capability = Capability.NONE
    ) -> Callable[[LowerFunction], OpFunction]:
        """A decorator that registers the lowering of the forward function."""

        def register_lowering(lower: LowerFunction) -> OpFunction:
            self.forward = OpFunction(
                self, self.name, self.inputs, self.outputs, lower, is_elementwise, is_pure, capabilities=capabilities
            )
            return self.forward

        return register_lowering

    def register_backward(
        self, reads: str, writes: str, is_elementwise: bool = False, capabilities: Capability = Capability.NONE
    ) -> Callable[[LowerFunction], OpFunction]:
        """A decorator that registers the lowering of a backward function, with space-separated operand names.

        The function runs if any gradient in `writes` is required. A gradient that no function writes is not computed.
        """

        def register_lowering(lower: LowerFunction) -> OpFunction:
            name = f"{self.name} {writes}"
            function = OpFunction(
                self, name, reads.split(), writes.split(), lower, is_elementwise, capabilities=capabilities
            )
            self.backward.append(function)
            return function

        return register_lowering

    def register_reference(self, reference: F) -> F:
        """A decorator that registers the NumPy reference."""
        self.reference = reference
        return reference
