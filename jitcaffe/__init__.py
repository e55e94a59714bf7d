"""All of Caffe, in Python on numba. The names here are pycaffe's, and a few of our own."""

# ruff: noqa: F401

from typing import TYPE_CHECKING

from jitcaffe import logs  # any module may log, so the handler must be there first
from jitcaffe.lazy import import_on_first_use

if TYPE_CHECKING:
    from jitcaffe import (
        _caffe,
        classifier,
        cluster,
        coord_map,
        detector,
        dnn,
        errors,
        formats,
        io,
        lab,
        net_spec,
        ops,
        proto,
        pycaffe,
        solvers,
    )
    from jitcaffe.blob import Blob
    from jitcaffe.classifier import Classifier
    from jitcaffe.detector import Detector
    from jitcaffe.devices import set_device, set_mode_cpu, set_mode_gpu
    from jitcaffe.errors import Error
    from jitcaffe.lab import assembly, check, check_gradient, compare
    from jitcaffe.layer_types import Layer, layer_type_list, register_layer
    from jitcaffe.logs import init_log, log
    from jitcaffe.net import Net
    from jitcaffe.net_spec import NetSpec, layers, params, to_proto
    from jitcaffe.proto.caffe_pb2 import TEST, TRAIN
    from jitcaffe.random_state import set_random_seed
    from jitcaffe.ranks import set_multiprocess, set_solver_count, set_solver_rank, solver_count, solver_rank
    from jitcaffe.solvers import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        Solver,
        get_solver,
    )
    from jitcaffe.solvers.communicator import has_nccl
    from jitcaffe.solvers.nccl import NCCL
    from jitcaffe.timer import Timer
    from jitcaffe.version import __version__

import_on_first_use(__name__)
