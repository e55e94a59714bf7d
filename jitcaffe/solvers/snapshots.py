"""A solver's snapshots: the weights in one file, and the state that names them in another."""

import glob
import itertools
import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from jitcaffe import formats
from jitcaffe.blob import Blob
from jitcaffe.errors import DataError, DefinitionError, Error, FileError
from jitcaffe.formats import FilePath, SolverSnapshot, StoredBlob
from jitcaffe.formats.hdf5 import load_h5py
from jitcaffe.logs import logger
from jitcaffe.net import Net
from jitcaffe.proto.caffe_pb2 import SolverParameter
from jitcaffe.solvers.resume_encoding import decode_rank_states, decode_timestamp, encode_resume_state
from jitcaffe.solvers.resume_state import RankState


def check_writable(param: SolverParameter) -> None:
    """Raise before training if no snapshot can be written to `snapshot_prefix`."""
    if param.snapshot_format == param.HDF5:
        load_h5py()
    directory, name = os.path.split(param.snapshot_prefix)
    try:
        # With the random part, this name is as long as a snapshot's can get.
        tempfile.NamedTemporaryFile(prefix=f"{name}_iter_", suffix=".writing-is-tried", dir=directory or ".").close()
    except OSError as error:
        cause = f"{os.path.abspath(directory)}: {error.strerror}"
        raise FileError(f"cannot write snapshots with snapshot_prefix '{param.snapshot_prefix}': {cause}") from error


class SnapshotWriter:
    """Writes the snapshots of one run. It overwrites only the snapshot that it wrote last, and backs up any other."""

    def __init__(self, param: SolverParameter, net: Net, history: Sequence[Blob]) -> None:
        self._param = param
        self._net = net
        self._history = history
        self._last_timestamp: int | None = None

    def start_new_run(self) -> None:
        self._last_timestamp = None

    def write_snapshot(self, iteration: int, current_step: int, states_by_rank: Mapping[int, RankState]) -> None:
        """The state comes last, so that every state on disk has its weights."""
        param = self._param
        is_hdf5 = param.snapshot_format == param.HDF5
        format_name, suffix = ("HDF5", ".h5") if is_hdf5 else ("binary proto", "")
        weights_path = f"{param.snapshot_prefix}_iter_{iteration}.caffemodel{suffix}"
        state_path = f"{param.snapshot_prefix}_iter_{iteration}.solverstate{suffix}"
        if _read_timestamp(state_path) != self._last_timestamp:
            _back_up_files([state_path, weights_path], param.snapshot_prefix)

        logger.info("Snapshotting to %s file %s", format_name, weights_path)
        write_weights = self._net.save_hdf5 if is_hdf5 else self._net.save
        write_weights(weights_path, param.snapshot_diff)

        logger.info("Snapshotting solver state to %s file %s", format_name, state_path)
        timestamp = time.time_ns()
        history = [StoredBlob(blob.read()) for blob in self._history]
        resume_state = encode_resume_state(states_by_rank, timestamp)
        write_state = formats.write_solver_state_hdf5 if is_hdf5 else formats.write_solver_state
        write_state(state_path, SolverSnapshot(iteration, weights_path, current_step, history, resume_state))
        self._last_timestamp = timestamp


def _back_up_files(paths: Sequence[str], prefix: str) -> None:
    """Move those of the files that exist, in order, to the first directory `PREFIX_backup_N` with room for all.

    They keep their names, so a state still finds its weights, and no pattern for a run's snapshots matches them.
    """
    names = list(map(os.path.basename, paths))

    def has_room(directory: str) -> bool:
        if not os.path.isdir(directory):
            return not os.path.lexists(directory)
        return not any(os.path.lexists(os.path.join(directory, name)) for name in names)

    directory = next(filter(has_room, (f"{prefix}_backup_{number}" for number in itertools.count(1))))
    for path in filter(os.path.isfile, paths):
        try:
            os.makedirs(directory, exist_ok=True)
            os.rename(path, os.path.join(directory, os.path.basename(path)))
        except OSError as error:
            raise FileError(f"cannot move the existing {path} to {directory}: {error.strerror}") from error
        logger.warning("Moved the existing %s to %s", path, directory)


def _read_timestamp(state_path: str) -> int:
    """When a solver state was written, in nanoseconds. It is 0 if the file is unreadable or stores no timestamp."""
    with suppress(Error):
        return decode_timestamp(formats.read_resume_state(state_path))
    return 0


def load_snapshot(path: FilePath, net: Net, history: Sequence[Blob]) -> tuple[SolverSnapshot, dict[int, RankState]]:
    """Put the snapshot's weights into the net, and return the rest. One that does not fit changes nothing."""
    state = formats.read_solver_state(path)
    mismatch = f"{path} is not a snapshot of this net and type of solver"
    if len(state.history) != len(history):
        raise DefinitionError(f"{mismatch}: it has {len(state.history)} history blobs, not {len(history)}")
    for index, (stored, blob) in enumerate(zip(state.history, history, strict=True)):
        if not stored.fits(blob.shape):
            raise DefinitionError(f"{mismatch}: history blob {index} has shape {stored.shape}, not {blob.shape}")
    if min(state.iteration, state.current_step) < 0:
        raise FileError(f"{path} is damaged: its iteration is {state.iteration} and its step {state.current_step}")
    try:
        states_by_rank = decode_rank_states(state.resume_state)
    except DataError as error:
        raise FileError(f"{path} is damaged: {error}") from error
    if state.learned_net:
        net.copy_from(_find_weights(os.fspath(path), state.learned_net))
    return state, states_by_rank


def _find_weights(state_path: str, learned_net: str) -> str:
    # The name is as it was where the snapshot was made, and the pair may have moved since.
    directory = os.path.dirname(state_path)
    adjacent_path = os.path.join(directory, os.path.basename(learned_net))
    if re.search(r"_backup_\d+$", os.path.abspath(directory)):
        learned_net = adjacent_path  # the stored path now belongs to a later run
    weights_path = next(filter(os.path.exists, (adjacent_path, learned_net)), None)
    if weights_path is None:
        raise FileError(f"{state_path} needs the weights {learned_net}, which are neither there nor beside it")
    return weights_path


def find_latest_snapshot(prefix: str) -> str | None:
    """The solver state with this prefix that was written last, whatever its iteration."""
    candidates = []
    for path in filter(os.path.isfile, glob.glob(f"{glob.escape(prefix)}_iter_*")):
        if match := re.fullmatch(r"_iter_(\d+)\.solverstate(\.h5)?", path[len(prefix) :]):
            # A stored timestamp survives copying. Caffe's files have only their modification time.
            timestamp = _read_timestamp(path) or os.stat(path).st_mtime_ns
            candidates.append((timestamp, int(match[1]), path))
    return max(candidates)[-1] if candidates else None
