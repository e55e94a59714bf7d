"""Reading weights, solver states and blobs. The format is detected from the content, not the file name."""

from collections.abc import Callable
from typing import BinaryIO

from jitcaffe.errors import DataError
from jitcaffe.formats import binary, hdf5
from jitcaffe.formats.files import HEAD_SIZE, FilePath, check_file_signature, is_binary, open_for_reading
from jitcaffe.formats.stored import SolverSnapshot, StoredBlob, StoredLayer

type Parser[Content] = Callable[[BinaryIO], Content]


def read_weights(path: FilePath) -> list[StoredLayer]:
    """Every layer of a .caffemodel of any version, or of an HDF5 file. The caller owns the arrays."""
    return _parse_file(path, "weights", binary.parse_weights, hdf5.parse_weights)


def read_solver_state(path: FilePath) -> SolverSnapshot:
    return _parse_file(path, "a solver state", binary.parse_solver_state, hdf5.parse_solver_state)


def read_resume_state(path: FilePath) -> bytes:
    """`read_solver_state(path).resume_state`, without reading the history."""
    return _parse_file(path, "a solver state", binary.parse_resume_state, hdf5.parse_resume_state)


def read_blob(path: FilePath) -> StoredBlob:
    return _parse_file(path, "a blob", binary.parse_blob, _reject_hdf5)


def _parse_file[Content](
    path: FilePath, description: str, parse_protobuf: Parser[Content], parse_hdf5: Parser[Content]
) -> Content:
    with open_for_reading(path, description) as file:
        head = file.read(HEAD_SIZE)
        check_file_signature(head)
        try:
            return parse_hdf5(file) if head.startswith(hdf5.SIGNATURE) else parse_protobuf(file)
        except DataError:
            if b":" in head and not is_binary(head):
                raise DataError("it is a text file where a binary one belongs; are two arguments swapped?") from None
            raise


def _reject_hdf5(file: BinaryIO) -> StoredBlob:
    raise DataError("it is an HDF5 file, not a .binaryproto")
