"""The jitcaffe engine of the comparison in `on_gpu.py`, and the definitions of the workloads."""

from functools import partial

import nets
from google.protobuf import json_format
from gpu_comparison import SOLVER_SETTINGS, generate_batch, generate_parameters, measure_seconds, sample_gradient

import jitcaffe
from jitcaffe import layers as L
from jitcaffe.kernels.runtime.device_context import synchronize
from jitcaffe.lab.timeline import format_timeline, measure_timeline
from jitcaffe.proto.caffe_pb2 import NetParameter, SolverParameter


def build_tiny_net(x):
    """Every layer type of the full-size nets, small enough for the simulator."""
    x = nets.max_pool(nets.lrn(nets.relu(nets.conv(x, 4, 3))))
    x = L.Concat(nets.relu(L.Eltwise(x, nets.conv_bn(x, 4))), nets.conv(x, 2, group=2))
    return nets.dense(L.Dropout(nets.global_average_pool(x), in_place=True), 10)


def build_small_net(x):
    """The net for compute-sanitizer: the same layer types, with GEMMs that are large enough for tensor cores."""
    x = nets.max_pool(nets.lrn(nets.relu(nets.conv(x, 96, 5))))
    residual_sum = nets.relu(L.Eltwise(nets.conv_bn(x, 128), nets.conv_bn(x, 128, 3)))
    x = L.Concat(residual_sum, nets.conv(x, 64, 3, group=2), nets.depthwise_bn_relu(x, 96, 1))
    x = nets.relu(nets.dense(nets.conv(x, 32, 3, stride=2), 600))
    return nets.dense(L.Dropout(x, in_place=True), 10)


NETS = nets.NETS | {"tiny": (build_tiny_net, (3, 4, 4)), "small": (build_small_net, (3, 32, 32))}


def _clear_fillers(definition):
    for layer in definition.layer:
        for param in layer.convolution_param, layer.inner_product_param:
            if param.num_output:
                param.ClearField("weight_filler")
                param.ClearField("bias_filler")


def create_workload(name, batch_size, is_training):
    """Return the net `name` as JSON data. Each layer has the `shapes` of its parameters, and no fillers."""
    definition = nets.assemble_definition(*NETS[name], batch_size, is_training)
    _clear_fillers(definition)
    net = jitcaffe.Net(definition, jitcaffe.TEST)
    layers = json_format.MessageToDict(definition, preserving_proto_field_name=True)["layer"]
    for layer in layers:
        layer["shapes"] = [blob.shape for blob in net.layer_dict[layer["name"]].blobs]
    title = f"{name} {'training' if is_training else 'inference'} {batch_size}"
    return {"name": title, "is_training": is_training, "shape": net.blobs["data"].shape, "layers": layers}


def _parse_definition(layers):
    return json_format.ParseDict({"layer": layers}, NetParameter(), ignore_unknown_fields=True)


def _write_inputs(net, workload):
    for name, values in zip(net.inputs, generate_batch(workload), strict=False):  # inference has no labels
        net.blobs[name].write(values)


def _compute_outputs(workload):
    """Run the net once without Dropout. Return its scores and any gradient samples, and its parameters by layer."""
    layers = [layer for layer in workload["layers"] if layer["type"] != "Dropout"]
    phase = jitcaffe.TRAIN if workload["is_training"] else jitcaffe.TEST
    net = jitcaffe.Net(_parse_definition(layers), phase)
    _write_inputs(net, workload)
    for layer in layers:
        for blob, values in zip(net.layer_dict[layer["name"]].blobs, generate_parameters(layer), strict=True):
            blob.write(values)
    scores_name = layers[-1]["bottom"][0]
    result = {"scores": net.forward([scores_name])[scores_name].copy()}
    if workload["is_training"]:
        net.backward()
        for name, blobs in net.params.items():
            if len(blobs[0].shape) > 1:
                result[f"gradient of {name}"] = sample_gradient(blobs[0].read_diff()).copy()
    return result, {name: [blob.read() for blob in blobs] for name, blobs in net.params.items()}


def run_workload(workload, config):
    """Yield one (variant, result) pair."""
    jitcaffe.init_log(1)
    jitcaffe.set_mode_gpu()
    result, parameters_by_layer = _compute_outputs(workload)
    definition = _parse_definition(workload["layers"])
    if workload["is_training"]:
        solver = jitcaffe.get_solver(SolverParameter(net_param=definition, lr_policy="fixed", **SOLVER_SETTINGS))
        net = solver.net
        _write_inputs(net, workload)
        run_once = partial(solver.step, 1)
    else:
        net = jitcaffe.Net(definition, jitcaffe.TEST)
        images, _ = generate_batch(workload)
        run_once = partial(net.forward, data=images)
    for name, arrays in parameters_by_layer.items():
        for blob, values in zip(net.params[name], arrays, strict=True):
            blob.write(values)
    result["seconds"] = measure_seconds(run_once, synchronize, config["seconds"])
    if config["profile"]:
        result["profile"] = format_timeline(measure_timeline(net, 3 if config["seconds"] else 1))
    yield config["name"], result
