"""Validates a solver definition, and builds its nets."""

import math

import numpy as np

from jitcaffe.errors import DefinitionError, add_error_context
from jitcaffe.logs import logger
from jitcaffe.net import Net, get_graph, weights
from jitcaffe.net.definition import read_definition
from jitcaffe.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, SolverParameter

_TRAIN_FIELDS = ("net", "net_param", "train_net", "train_net_param")
_MINIMUM_VALUES = {"iter_size": 1, "average_loss": 1, "max_iter": 0, "display": 0, "snapshot": 0, "test_interval": 0}


def check_settings(param: SolverParameter) -> None:
    for name, minimum in _MINIMUM_VALUES.items():
        if getattr(param, name) < minimum:
            raise DefinitionError(f"{name} must be at least {minimum}, not {getattr(param, name)}")
    for field, value in param.ListFields():
        if isinstance(value, float) and not math.isfinite(value) and field.name != "clip_gradients":
            raise DefinitionError(f"{field.name} must be a finite number, not {value}")
    if param.regularization_type not in ("L1", "L2") and param.weight_decay:
        raise DefinitionError(f"regularization_type must be 'L1' or 'L2', not '{param.regularization_type}'")
    train_fields = [name for name in _TRAIN_FIELDS if param.HasField(name)]
    if len(train_fields) != 1:
        description = " and ".join(train_fields) or "none"
        raise DefinitionError(f"a solver needs exactly one of {', '.join(_TRAIN_FIELDS)}, but has {description}")
    _check_tests(param, has_shared_net=train_fields[0] in ("net", "net_param"))


def _check_tests(param: SolverParameter, has_shared_net: bool) -> None:
    count = len(param.test_iter)
    explicit_count = len(param.test_net) + len(param.test_net_param)
    if count < explicit_count or (count > explicit_count and not has_shared_net):
        raise DefinitionError(
            f"each test net needs one test_iter, but there are {explicit_count} nets and {count} test_iter"
        )
    if param.test_state and len(param.test_state) != count:
        raise DefinitionError(f"there are {count} test nets but {len(param.test_state)} test_state")
    if count and not param.test_interval:
        raise DefinitionError("a solver with test nets needs a positive test_interval")
    if min(param.test_iter, default=0) < 0:
        raise DefinitionError(f"test_iter cannot be negative, as {min(param.test_iter)} is")


def build_nets(param: SolverParameter, source: str, dtype: np.dtype, builds_test_nets: bool) -> tuple[Net, list[Net]]:
    """The training net, and the test nets. As in Caffe, those have their own parameters until their first test."""

    def build_net(field: str, path_or_param: str | NetParameter, phase: int, state_override: NetState) -> Net:
        definition = NetParameter()
        with add_error_context(source):
            definition.CopyFrom(read_definition(path_or_param) if isinstance(path_or_param, str) else path_or_param)
        state = NetState(phase=phase)
        state.MergeFrom(definition.state)
        state.MergeFrom(state_override)
        definition.ClearField("state")
        label = path_or_param if isinstance(path_or_param, str) else f"{source}: {field}"
        logger.info("Creating %s net from %s", "training" if phase == TRAIN else "test", label)
        return Net(definition, state.phase, state.level, state.stage, dtype=dtype, source=label)

    field = next(filter(param.HasField, _TRAIN_FIELDS))
    net = build_net(field, getattr(param, field), TRAIN, param.train_state)
    tests = [(name, path_or_param) for name in ("test_net_param", "test_net") for path_or_param in getattr(param, name)]
    tests += [(field, getattr(param, field))] * (len(param.test_iter) - len(tests))
    states = param.test_state or [NetState()] * len(tests)
    required_tests = zip(tests, states, strict=True) if builds_test_nets else ()
    test_nets = [build_net(name, path_or_param, TEST, state) for (name, path_or_param), state in required_tests]
    paths = list(filter(None, (path.strip() for path_list in param.weights for path in path_list.split(","))))
    for path in paths:
        logger.info("Finetuning from %s", path)
    weights.load_weights([get_graph(solver_net) for solver_net in (net, *test_nets)], paths)
    return net, test_nets
