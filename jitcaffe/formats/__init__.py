"""Caffe's files: prototxt of every generation, weights, solver states and single blobs."""

# ruff: noqa: F401

from typing import TYPE_CHECKING

from jitcaffe.lazy import import_on_first_use

if TYPE_CHECKING:
    from jitcaffe.formats.binary import blob_from_proto, blob_to_proto, write_blob, write_solver_state, write_weights
    from jitcaffe.formats.files import FilePath, InMemoryFile, atomic_write, open_for_reading
    from jitcaffe.formats.hdf5 import write_solver_state_hdf5, write_weights_hdf5
    from jitcaffe.formats.prototxt import UnknownFieldError, read_net, read_solver, read_text, write_text
    from jitcaffe.formats.readers import read_blob, read_resume_state, read_solver_state, read_weights
    from jitcaffe.formats.stored import SolverSnapshot, StoredBlob, StoredLayer
    from jitcaffe.formats.upgrade import upgrade_net, upgrade_solver

import_on_first_use(__name__)
