"""pycaffe's `NCCL`: data-parallel training by processes that a script starts itself, one for each GPU."""

import zlib
from typing import TYPE_CHECKING

from jitcaffe import ranks
from jitcaffe.blob import Blob
from jitcaffe.devices import find_gpu_backend
from jitcaffe.errors import DefinitionError, ResourceError
from jitcaffe.net import Net, get_graph
from jitcaffe.solvers.communicator import Communicator, create_unique_id
from jitcaffe.solvers.data_parallel import select_exchanged_learnables

if TYPE_CHECKING:
    from jitcaffe.solvers.solver import Solver


class NCCL:
    """Connects `solver` to those of the other ranks. It blocks until `solver_count()` ranks have passed this `uid`."""

    def __init__(self, solver: "Solver", uid: bytes) -> None:
        backend = find_gpu_backend()
        if backend is None:
            raise ResourceError("NCCL needs GPU mode: call set_mode_gpu() first")
        self._solver = solver
        self._is_registered = False
        parameters = [(blob.shape, blob.dtype) for blob in self._get_parameters()]
        gradients = [blob.shape for blob in self._get_exchanged_parameters()]
        self._communicator = Communicator(backend.device, uid, ranks.solver_rank(), ranks.solver_count())
        # Collectives with different counts would hang, or corrupt memory.
        if not self._communicator.is_equal_on_all_ranks(zlib.crc32(repr((parameters, gradients)).encode())):
            raise DefinitionError("the ranks have different parameters: all must use the same net and solver")
        ranks.set_multiprocess(True)

    @staticmethod
    def new_uid() -> bytes:
        """Call it in one process, which must live until all ranks have connected, and pass the result to each rank."""
        return create_unique_id()

    def bcast(self) -> None:
        """Replace this rank's parameters with those of rank 0."""
        self._communicator.broadcast_data(self._get_parameters())
        self._communicator.device.synchronize()

    def register_callback(self, net: Net) -> None:
        """Average the gradients of `net` before each update. Further calls have no effect.

        This implements both `solver.add_callback(nccl)` and `net.after_backward(nccl)`. A reduction after each layer
        would prevent fusion, and overlap nothing, since it shares the stream of the backward pass.
        """
        if net is not self._solver.net:
            raise DefinitionError(
                "an NCCL object only serves the solver that it was created with, and its training net"
            )
        if not self._is_registered:
            self._solver.add_callback(lambda: None, self._average_gradients)
            self._is_registered = True

    def _average_gradients(self) -> None:
        self._communicator.average_diffs(self._get_exchanged_parameters())

    def _get_parameters(self) -> list[Blob]:
        return [learnable.blob for learnable in get_graph(self._solver.net).learnables]

    def _get_exchanged_parameters(self) -> list[Blob]:
        learnables = select_exchanged_learnables(self._solver.net, with_frozen=self._solver.param.clip_gradients >= 0)
        return [learnable.blob for learnable in learnables]
