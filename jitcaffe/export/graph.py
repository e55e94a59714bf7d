"""An ONNX graph under construction, with tensors that take Python's operators."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitcaffe.blob import Shape
from jitcaffe.errors import import_optional
from jitcaffe.export.dynamic_sizes import DynamicSize, NeedsFixedBatch

onnx: Any = import_optional("onnx", "export", "onnx")
FLOAT, INTEGER = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
END = 2**62  # of a slice that takes all that is left


def as_int64(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.int64)


def _create_operator(op_type: str, is_reflected: bool = False) -> Any:
    return lambda self, other: self.graph.add(op_type, *((other, self) if is_reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is known for blobs and for the results of `reshape`. A constant also has its `value`."""

    graph: "Graph"
    name: str
    shape: Shape | None = None
    value: np.ndarray | None = field(default=None, repr=False)
    is_as_declared: bool = False

    __array_ufunc__ = None  # so that an array on the left of an operator defers to this class
    __add__, __radd__ = _create_operator("Add"), _create_operator("Add", True)
    __sub__, __rsub__ = _create_operator("Sub"), _create_operator("Sub", True)
    __mul__, __rmul__ = _create_operator("Mul"), _create_operator("Mul", True)
    __truediv__, __rtruediv__ = _create_operator("Div"), _create_operator("Div", True)
    __pow__, __mod__, __matmul__, __and__ = (
        _create_operator("Pow"),
        _create_operator("Mod"),
        _create_operator("MatMul"),
        _create_operator("And"),
    )
    __gt__, __lt__ = _create_operator("Greater"), _create_operator("Less")
    __ge__, __le__ = _create_operator("GreaterOrEqual"), _create_operator("LessOrEqual")

    @property
    def sizes(self) -> Shape:
        assert self.shape is not None
        return self.shape

    def apply(self, op_type: str, *others: Any, **attributes: Any) -> "Tensor":
        """The result of the ONNX operator `op_type`, with this as its first input."""
        return self.graph.add(op_type, self, *others, **attributes)

    def with_shape(self, shape: Iterable[int]) -> "Tensor":
        return Tensor(self.graph, self.name, tuple(shape), self.value)

    def as_declared(self) -> "Tensor":
        """Says of a rule's result that it has the shape of the blob that it goes to, which saves a Reshape."""
        return Tensor(self.graph, self.name, is_as_declared=True)

    def reshape(self, *shape: int) -> "Tensor":
        if shape == self.shape:
            return self
        sizes = [-1 if isinstance(size, DynamicSize) else size for size in shape]
        if self.value is not None and -1 not in sizes:
            return self.graph.constant(self.value.reshape(shape))
        if sizes.count(-1) > 1 or (-1 in sizes and 0 in sizes):
            raise NeedsFixedBatch
        return self.apply("Reshape", as_int64(sizes), allowzero=int(0 in sizes)).with_shape(shape)

    def slice(self, axis: int, start: int, end: int = END) -> "Tensor":
        return self.apply("Slice", as_int64([start]), as_int64([end]), as_int64([axis]))

    def take(self, indices: "Tensor | ArrayLike", axis: int) -> "Tensor":
        return self.apply("Gather", indices if isinstance(indices, Tensor) else as_int64(indices), axis=axis)

    def unsqueeze(self, *axes: int) -> "Tensor":
        return self.apply("Unsqueeze", as_int64(axes))

    def transpose(self, *order: int) -> "Tensor":
        result = self.apply("Transpose", perm=order)
        return result if self.shape is None else result.with_shape(self.shape[axis] for axis in order)

    def filled(self, value: float) -> "Tensor":
        return self.graph.add("Expand", value, self.apply("Shape"))

    def arange_along(self, axis: int) -> "Tensor":
        """0, 1, 2 and so on, for each index along an axis."""
        return self.graph.add("Range", 0, self.apply("Shape").take(axis, 0).cast(FLOAT), 1)

    def cast(self, data_type: int) -> "Tensor":
        return self.apply("Cast", to=data_type)

    def linear(self, scale: float, shift: float = 0) -> "Tensor":
        scaled = self if scale == 1 else self * scale
        return scaled + shift if shift else scaled


class Graph:
    """Tensors are named after `scope`, the current layer, and never take a `reserved` name."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.scope = ""
        self.nodes: list[Any] = []
        self._constants: dict[str, np.ndarray] = {}
        self._used_names = set(reserved)

    def new_name(self, hint: str) -> str:
        name, number = f"{self.scope}/{hint}", 1
        while name in self._used_names:
            name, number = f"{self.scope}/{hint}_{number}", number + 1
        self._used_names.add(name)
        return name

    def constant(self, values: ArrayLike) -> Tensor:
        """Integer and boolean arrays keep their dtype. All else, Python's numbers included, becomes float32."""
        is_exact = isinstance(values, np.ndarray) and values.dtype.kind in "ib"
        array = np.asarray(values, None if is_exact else np.float32)
        name = self.new_name("constant")
        self._constants[name] = array
        return Tensor(self, name, array.shape, array)

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        return self.add_multi_output(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Tensor]:
        """A node with `count` outputs. An input is a tensor, the values of a constant, or None if left out."""
        names = ["" if x is None else (x if isinstance(x, Tensor) else self.constant(x)).name for x in inputs]
        outputs = [self.new_name(op_type) for _ in range(count)]
        self.nodes.append(onnx.helper.make_node(op_type, names, outputs, outputs[0], **attributes))
        return [Tensor(self, name) for name in outputs]

    def extract_subgraph(self, start: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        """The nodes from index `start` on as the body of a loop. Of outer tensors it may use only constants."""
        outputs = [output.apply("Identity") for output in outputs]
        nodes, self.nodes = self.nodes[start:], self.nodes[:start]
        sides = ([_create_value_info(x.name, None) for x in side] for side in (inputs, outputs))
        return onnx.helper.make_graph(nodes, self.new_name("body"), *sides, self._create_initializers(nodes, {}))

    def finish(
        self, graph_proto: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], names: Mapping[str, str]
    ) -> None:
        """Fill a GraphProto with what the outputs need. `inputs` and `outputs` map to shapes; `names` renames."""
        needed = set(outputs)
        kept = []
        for node in reversed(self.nodes):
            for side in node.input, node.output:
                side[:] = [names.get(name, name) for name in side]
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                kept.append(node)
        graph_proto.node.extend(reversed(kept))
        graph_proto.initializer.extend(self._create_initializers(kept, names))
        graph_proto.input.extend(_create_value_info(name, shape) for name, shape in inputs.items() if name in needed)
        graph_proto.output.extend(_create_value_info(name, shape) for name, shape in outputs.items())

    def _create_initializers(self, nodes: Sequence[Any], names: Mapping[str, str]) -> Iterable[Any]:
        used = {name for node in nodes for name in node.input}
        pairs = ((array, names.get(name, name)) for name, array in self._constants.items())
        return (onnx.numpy_helper.from_array(array, name) for array, name in pairs if name in used)


def _create_value_info(name: str, shape: Sequence[int | str] | None) -> Any:
    return onnx.helper.make_tensor_value_info(name, FLOAT, shape)
