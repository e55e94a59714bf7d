"""Upgrading net and solver definitions from older versions of the schema."""

import copy

from jitcaffe.errors import DefinitionError
from jitcaffe.formats.upgrade_v0 import TRANSFORM_FIELDS, merge_field, upgrade_v0_layers
from jitcaffe.proto.caffe_pb2 import BlobShape, LayerParameter, NetParameter, SolverParameter, V1LayerParameter

# The types whose name is not simply their old constant in CamelCase.
_IRREGULAR_LAYER_TYPES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_SOLVER_TYPES = {name.upper(): name for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")}
# V1 has a repeated field for each of these, with one entry per parameter blob.
_PARAM_SPEC_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_DATA_PARAM_FIELDS = {"Data": "data_param", "ImageData": "image_data_param", "WindowData": "window_data_param"}


def upgrade_net(original: NetParameter) -> NetParameter:
    """A copy of the net that uses only `layer`, with its `input` fields as an Input layer."""
    if original.layers and original.layer:
        raise DefinitionError("the net mixes `layer` with the older `layers`; write them all one way")
    net = copy.deepcopy(original)
    net.layer.extend(map(_upgrade_v1_layer, upgrade_v0_layers(net)))
    # Old weights files list inputs without shapes, which are dropped.
    if net.input and (net.input_shape or net.input_dim):
        inputs = LayerParameter(
            name="input", type="Input", top=net.input, input_param={"shape": _get_input_shapes(net)}
        )
        net.layer.insert(0, inputs)
    for field in ("layers", "input", "input_shape", "input_dim"):
        net.ClearField(field)
    for layer in net.layer:
        # Old nets list BatchNorm's three statistics, which a solver must not update.
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for spec in layer.param:
                spec.lr_mult = spec.decay_mult = 0
    return net


def upgrade_solver(original: SolverParameter) -> SolverParameter:
    """A copy of the solver with `type` in place of `solver_type`, and its inline nets upgraded."""
    solver = copy.deepcopy(original)
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise DefinitionError("the solver has both `type` and the older `solver_type`; keep one")
        solver.type = _SOLVER_TYPES[SolverParameter.SolverType.Name(solver.solver_type)]
        solver.ClearField("solver_type")
    inline_nets = [getattr(solver, field) for field in ("net_param", "train_net_param") if solver.HasField(field)]
    for net in (*inline_nets, *solver.test_net_param):
        net.CopyFrom(upgrade_net(net))
    return solver


def _get_input_shapes(net: NetParameter) -> list[BlobShape]:
    count = len(net.input)
    shapes = net.input_shape or [
        BlobShape(dim=net.input_dim[end - 4 : end]) for end in range(4, len(net.input_dim) + 1, 4)
    ]
    if len(shapes) < count:
        raise DefinitionError(
            f"input '{net.input[len(shapes)]}' has no shape: each `input` needs one `input_shape` or four `input_dim`"
        )
    return shapes[:count]


def _upgrade_v1_layer(v1_layer: V1LayerParameter) -> LayerParameter:
    layer = LayerParameter()
    for field, value in v1_layer.ListFields():
        if field.name == "type":
            constant = V1LayerParameter.LayerType.Name(value)
            layer.type = _IRREGULAR_LAYER_TYPES.get(constant, constant.title().replace("_", ""))
        elif field.name in _PARAM_SPEC_FIELDS:
            for index, entry in enumerate(value):
                spec = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(spec, _PARAM_SPEC_FIELDS[field.name], entry)
        else:
            merge_field(layer, field.name, value)
    if layer.type in _DATA_PARAM_FIELDS:
        data_param = getattr(layer, _DATA_PARAM_FIELDS[layer.type])
        for name in filter(data_param.HasField, TRANSFORM_FIELDS):
            setattr(layer.transform_param, name, getattr(data_param, name))
            data_param.ClearField(name)
    return layer
