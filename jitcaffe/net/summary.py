"""A net as a table of its layers' shapes, parameters and costs."""

from collections.abc import Sequence
from dataclasses import dataclass

from jitcaffe.blob import Blob
from jitcaffe.kernels.descriptors.geometry import Window
from jitcaffe.layer_types.layer import Layer
from jitcaffe.ops.cost import count_flops
from jitcaffe.proto.caffe_pb2 import LayerParameter
from jitcaffe.tables import Table, escape_control_characters, format_metric, format_shape

_HEADINGS = "Layer", "Type", "Tops", "Shapes", "Parameters", "FLOPs", "Memory"


@dataclass
class LayerSummary:
    """A top of None has an unknown shape, and `error` gives the cause unless an earlier layer's does."""

    param: LayerParameter
    tops: Sequence[Blob | None]
    parameters: Sequence[Blob] = ()
    flops: int = 0
    memory: int = 0  # bytes, of the tops that do not share a bottom's
    windows: Sequence[Window] = ()
    error: str = ""

    @classmethod
    def from_layer(
        cls, param: LayerParameter, layer: Layer, bottoms: Sequence[Blob], tops: Sequence[Blob]
    ) -> "LayerSummary":
        shared = {blob.data_storage for blob in (*bottoms, *layer.blobs)}
        memory = sum(top.count * top.dtype.itemsize for top in tops if top.data_storage not in shared)
        op_calls = layer._get_trace().op_calls
        windows = next((call.attributes["windows"] for call in op_calls if "windows" in call.attributes), ())
        flop_count = sum(count_flops(call.op.forward, call.shapes) for call in op_calls)
        return cls(param, tops, layer.blobs, flop_count, memory, windows)

    def format_cells(self) -> list[str]:
        shapes = [format_shape(top.shape) if top else "?" for top in self.tops]
        count = sum(blob.count for blob in self.parameters)
        numbers = (
            (count, f"{count:,}"),
            (self.flops, format_metric(self.flops)),
            (self.memory, format_metric(self.memory, "B")),
        )
        names = self.param.name, self.param.type, ", ".join(self.param.top), ", ".join(shapes)
        return [*names, *(text if number else "" for number, text in numbers)]


@dataclass
class NetSummary:
    name: str
    rows: Sequence[LayerSummary]

    def __post_init__(self) -> None:
        self.rows = [row for row in self.rows if not _is_automatic_split(row.param)]

    def create_table(self) -> Table:
        return Table(_HEADINGS, [row.format_cells() for row in self.rows], _HEADINGS[4:])

    def format_totals(self) -> str:
        parameters: dict[object, Blob] = {}
        for row in self.rows:
            names = [spec.name for spec in row.param.param] + [""] * len(row.parameters)
            parameters |= {name or blob: blob for name, blob in zip(names, row.parameters, strict=False)}
        count = sum(blob.count for blob in parameters.values())
        size = format_metric(sum(blob.count * blob.dtype.itemsize for blob in parameters.values()), "B")
        flop_count = format_metric(sum(row.flops for row in self.rows), "FLOPs")
        memory = format_metric(sum(row.memory for row in self.rows), "B")
        bound = "at least " if any(None in row.tops or row.error for row in self.rows) else ""
        costs = f"{bound}{count:,} parameters ({size}), {flop_count} a forward pass, {memory} of blobs"
        return f"{escape_control_characters(self.name)}: {len(self.rows)} layers, {costs}"

    def format_html(self) -> str:
        return self.create_table().html(self.format_totals())


def _is_automatic_split(param: LayerParameter) -> bool:
    return param.type == "Split" and param.name.endswith("_split") and param.top[:1] == [f"{param.name}_0"]
