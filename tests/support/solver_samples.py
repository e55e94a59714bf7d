"""A linear regression net with closed-form gradients, and solvers for it."""

import numpy as np
from google.protobuf import text_format

import jitcaffe
from jitcaffe.proto.caffe_pb2 import SolverParameter

BATCH, INPUTS, OUTPUTS = 4, 37, 3
SOLVER_TYPES = {
    "SGD": "momentum: 0.875",
    "Nesterov": "momentum: 0.875",
    "AdaGrad": "",
    "RMSProp": "rms_decay: 0.75",
    "AdaDelta": "momentum: 0.875 delta: 0.001",
    "Adam": "momentum: 0.875",
}


def format_regression_net(layer="", inputs=INPUTS):
    return f"""
    layer {{ name: "feed" type: "Input" top: "x" top: "y"
             input_param {{ shape {{ dim: {BATCH} dim: {inputs} }} shape {{ dim: {BATCH} dim: {OUTPUTS} }} }} }}
    layer {{ name: "fit" type: "InnerProduct" bottom: "x" top: "guess" {layer}
             inner_product_param {{ num_output: {OUTPUTS} weight_filler {{ type: "gaussian" std: 0.1 }} }} }}
    layer {{ name: "loss" type: "EuclideanLoss" bottom: "guess" bottom: "y" top: "loss" }}
    """


def create_solver_definition(settings="", net=None):
    param = text_format.Parse(settings, SolverParameter())
    defaults = text_format.Parse(f"net_param {{ {net or format_regression_net()} }}", SolverParameter())
    defaults.MergeFrom(SolverParameter(base_lr=0.01, lr_policy="fixed", random_seed=1, snapshot_prefix="run"))
    defaults.MergeFrom(param)
    return defaults


def make_solver(settings="", net=None, solver_type="SGD", dtype=np.float32):
    solver = jitcaffe.get_solver(
        create_solver_definition(f'type: "{solver_type}" {SOLVER_TYPES[solver_type]} {settings}', net), dtype=dtype
    )
    for solver_net in solver.net, *solver.test_nets:
        random = np.random.default_rng(0)
        for name in solver_net.inputs:
            solver_net.blobs[name].write(random.normal(size=solver_net.blobs[name].shape))
    return solver


def flatten_weights(net):
    return np.concatenate([blob.read().ravel() for blobs in net.params.values() for blob in blobs])
