"""Applies an update rule to all of a net's parameters with one executable."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.blob import Blob
from jitcaffe.devices import get_gpu_backend
from jitcaffe.formats import StoredBlob
from jitcaffe.kernels.backend import Backend
from jitcaffe.kernels.descriptors.operands import Input, MatrixView, broadcast_scalar
from jitcaffe.kernels.formula.inline import Formula, get_input_names
from jitcaffe.kernels.runtime.memory import allocate_zeros
from jitcaffe.kernels.runtime.steps import Step
from jitcaffe.logs import logger
from jitcaffe.net.graph import Learnable
from jitcaffe.ops.update_rules import square
from jitcaffe.proto.caffe_pb2 import SolverParameter
from jitcaffe.storage import PLAIN, Storage, StorageAccess, execute


class UpdateRule(NamedTuple):
    formula: Formula
    history_count: int = 1  # history blobs per parameter
    accumulates_gradients: bool = True  # if so, the history changes even at a learning rate of zero


class _Parameter(NamedTuple):
    blob: Blob
    history: list[Blob]
    lr_mult: float
    decay_mult: float


class ParameterUpdater:
    """The hyperparameters in `param` may change between steps. The executables are rebuilt when needed."""

    def __init__(
        self, rule: UpdateRule, learnables: Sequence[Learnable], param: SolverParameter, dtype: np.dtype
    ) -> None:
        self._rule = rule
        self._param = param
        self._dtype = dtype
        self._parameters: list[_Parameter] = []
        for learnable in learnables:
            history = [Blob(learnable.blob.shape, dtype) for _ in range(rule.history_count)]
            spec = learnable.spec
            self._parameters.append(_Parameter(learnable.blob, history, spec.lr_mult, spec.decay_mult))
        self._frozen_parameters = [parameter for parameter in self._parameters if not parameter.lr_mult]
        # In the order of Caffe's snapshots.
        self.history = [
            parameter.history[index] for index in range(rule.history_count) for parameter in self._parameters
        ]
        self._lr_mults = np.array([parameter.lr_mult for parameter in self._parameters], dtype)
        fields = SolverParameter.DESCRIPTOR.fields_by_name
        self._hyperparameter_names = [
            "weight_decay",
            *(name for name in get_input_names(rule.formula) if name in fields),
        ]
        self._reset_executables()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterUpdater":
        """A copy builds its own executables, as the original's hold the addresses of the original's memory."""
        duplicate = copy.copy(self)
        for name in "_param", "_parameters", "_frozen_parameters", "history":
            setattr(duplicate, name, copy.deepcopy(getattr(self, name), memo))
        duplicate._reset_executables()
        return duplicate

    def _reset_executables(self) -> None:
        self._rates = allocate_zeros(len(self._parameters), self._dtype)
        self._gradient_scale = allocate_zeros(1, self._dtype)
        self.condition = allocate_zeros(1, self._dtype)  # on a GPU, the update has no effect while this is not finite
        self._sums_of_squares = allocate_zeros(len(self._parameters), self._dtype)
        self._operands: list[StorageAccess] = []  # the data and diffs that the update reads and writes
        self._diffs: list[StorageAccess] = []
        self._update_executable: Callable[[], None] = lambda: None
        self._norm_executable = self._update_executable
        self._uploaded_factors = math.nan, math.nan  # the values behind `_rates` and `_gradient_scale`
        self._seen_blob_change = -1
        self._storage_key: list[tuple[int, Storage, Storage]] = []
        self._executable_key: tuple[object, ...] = ()

    def __call__(self, backend: Backend, rate: float) -> None:
        """Apply one update at the learning rate `rate`. Each diff then holds the amount subtracted from its data."""
        self._rebuild_if_stale(backend)
        scale = self._compute_clipping_factor() / self._param.iter_size
        if (rate, scale) != self._uploaded_factors:
            self._uploaded_factors = math.nan, math.nan  # in case of a KeyboardInterrupt on the next lines
            self._rates[:] = self._lr_mults * rate
            self._gradient_scale[0] = scale
            self._uploaded_factors = rate, scale
        execute(self._update_executable, reads=self._operands, writes=self._operands)

    def load_history(self, stored: Sequence[StoredBlob]) -> None:
        for blob, values in zip(self.history, stored, strict=True):
            if values.data.any():
                blob.data_storage.adopt(values.data)
            else:
                blob.data_storage.clear()  # so that the update still skips frozen parameters
        self.invalidate_executables()

    def invalidate_executables(self) -> None:
        self._executable_key = ()

    def _compute_clipping_factor(self) -> float:
        limit = self._param.clip_gradients
        if limit < 0:
            return 1.0
        execute(self._norm_executable, reads=self._diffs, writes=())
        norm = math.sqrt(sum(self._sums_of_squares[:].tolist()))
        if not norm > limit:
            return 1.0
        message = "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g"
        logger.info(message, norm, limit, limit / norm)
        return limit / norm

    def _is_update_no_op(self, frozen: _Parameter, weight_decay: float) -> bool:
        """Whether the rule would leave a frozen parameter unchanged. If its first history is zero, all are."""
        if self._rule.accumulates_gradients and weight_decay and frozen.decay_mult:
            return False
        return frozen.blob.diff_storage.is_zero and frozen.history[0].data_storage.is_zero

    def _rebuild_if_stale(self, backend: Backend) -> None:
        last_blob_change = Blob.last_change
        if self._seen_blob_change != last_blob_change:
            blobs = (parameter.blob for parameter in self._parameters)
            self._storage_key = [(blob.count, blob.data_storage, blob.diff_storage) for blob in blobs]
            self._seen_blob_change = last_blob_change
        param = self._param
        hyperparameters = [getattr(param, name) for name in self._hyperparameter_names]
        weight_decay = hyperparameters[0]
        skipped_blobs = [
            frozen.blob for frozen in self._frozen_parameters if self._is_update_no_op(frozen, weight_decay)
        ]
        is_unclipped = param.clip_gradients < 0
        key = (
            self._storage_key,
            skipped_blobs,
            hyperparameters,
            param.regularization_type,
            is_unclipped,
            backend,
        )
        if key != self._executable_key:
            self._executable_key = ()  # in case of a KeyboardInterrupt during the build
            self._build_executables(backend, set(skipped_blobs))
            self._executable_key = key

    def _build_executables(self, backend: Backend, skipped_blobs: set[Blob]) -> None:
        self._operands = []
        self._diffs = []
        update_steps: list[Step] = []
        norm_steps: list[Step] = []
        for index, parameter in enumerate(self._parameters):
            blob = parameter.blob
            if blob in skipped_blobs:
                continue
            self._operands += [(blob.data_storage, PLAIN), (blob.diff_storage, PLAIN)]
            self._diffs.append((blob.diff_storage, PLAIN))
            update_steps += self._create_update_steps(backend, index, parameter)
            if self._param.clip_gradients >= 0:
                norm_steps += self._create_norm_steps(backend, index, blob)
        self._sums_of_squares[:] = 0
        self._update_executable = backend.build_executable(update_steps)
        self._norm_executable = backend.build_executable(norm_steps)

    def _create_update_steps(self, backend: Backend, index: int, parameter: _Parameter) -> list[Step]:
        blob = parameter.blob
        param = self._param
        # Only the update uses the histories, so one transition covers every run of the executable.
        for history in parameter.history:
            history.reshape(blob.shape)
            history.data_storage.ensure_layout(PLAIN)
            history.data_storage.overwrite(PLAIN)
        storages = blob.data_storage, blob.diff_storage, *(history.data_storage for history in parameter.history)
        arrays = [MatrixView(storage.pointer(PLAIN), blob.count) for storage in storages]
        decay = param.weight_decay * parameter.decay_mult
        scalars: dict[str, Input] = {
            "rate": broadcast_scalar(self._rates + index),
            "scale": broadcast_scalar(self._gradient_scale),
            "l1": decay if param.regularization_type == "L1" else 0.0,
            "l2": decay if param.regularization_type == "L2" else 0.0,
            "tiny": 16 * float(np.finfo(self._dtype).tiny),
            **{name: getattr(param, name) for name in self._hyperparameter_names},
        }
        inputs = [*arrays, *(scalars[name] for name in get_input_names(self._rule.formula)[len(arrays) :])]
        steps = backend.map_elementwise(self._rule.formula, 1, blob.count, inputs, arrays)
        if not backend.device:
            return steps
        return [get_gpu_backend(backend.device).make_conditional(step, self.condition) for step in steps]

    def _create_norm_steps(self, backend: Backend, index: int, blob: Blob) -> list[Step]:
        diff = MatrixView(blob.diff_storage.pointer(PLAIN), blob.count)
        return backend.sum_rows(square, 1, blob.count, [diff], self._sums_of_squares + index)
