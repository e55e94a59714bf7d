"""Asynchronous copies into shared memory, and the mbarriers that signal their completion (compute capability 9.0).

An mbarrier takes `MBARRIER_WORDS` elements of a float32 shared array. In the simulator, copies complete at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from jitcaffe.kernels.cuda.runtime.assembly import inline_ptx
from jitcaffe.kernels.cuda.runtime.intrinsics import Memory, load, store
from jitcaffe.kernels.cuda.runtime.simulator import get_simulated_launch

MBARRIER_WORDS = 2


@dataclass
class _SimulatedMbarrier:
    arrival_count: int
    arrivals: int = 0

    @property
    def parity(self) -> int:
        return self.arrivals // self.arrival_count & 1


def _simulate_arrival(index: int) -> None:
    launch = get_simulated_launch()
    barrier = launch.block_state["mbarrier", int(index)]
    barrier.arrivals += 1
    if barrier.arrivals % barrier.arrival_count == 0:
        launch.notify_waiters()


@inline_ptx("mbarrier.init.shared.b64 [$0], $1; fence.proxy.async.shared::cta;")
def initialize_mbarrier(shared: Memory, index: int, arrival_count: int) -> None:
    """A phase completes after `arrival_count` arrivals. The block must synchronize before the first use."""
    get_simulated_launch().block_state["mbarrier", int(index)] = _SimulatedMbarrier(arrival_count)


@inline_ptx("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra RETRY; }")
def wait_for_phase(shared: Memory, index: int, parity: int) -> None:
    """Wait until the phase with this parity has completed. On a new mbarrier, parity 1 counts as completed."""
    launch = get_simulated_launch()
    barrier = launch.block_state["mbarrier", int(index)]
    launch.wait_until(lambda: barrier.parity != parity)


@inline_ptx("{ .reg .pred p; bar.warp.sync -1; setp.eq.s32 p, $1, 0; @p mbarrier.arrive.shared.b64 _, [$0]; }")
def arrive_as_warp(shared: Memory, index: int, lane: int) -> None:
    """One arrival for the whole warp, after all its lanes have come here."""
    get_simulated_launch().gather_in_warp(None)
    if lane == 0:
        _simulate_arrival(index)


@inline_ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];")
def arrive_after_copies(shared: Memory, index: int) -> None:
    """One arrival, when all of this thread's earlier asynchronous copies have completed."""
    _simulate_arrival(index)


@inline_ptx("cp.async.wait_all;")
def wait_for_copies() -> None:
    """A thread must not exit with copies in flight."""


@cache
def create_async_copy(lanes: int) -> Callable[..., None]:
    """A function that starts copying 1 or 4 float32 values, or fills their destination with zeros."""
    cache_operator = "cg" if lanes == 4 else "ca"  # only 16-byte copies can bypass L1
    byte_count = 4 * lanes

    @inline_ptx(
        "{ .reg .pred is_zero; setp.ne.b32 is_zero, $2, 0;"
        f" cp.async.{cache_operator}.shared.global [$0], [$1], {byte_count}, is_zero; }}"
    )
    def copy_async(shared: Memory, dst_index: int, source: Memory, src_index: int, zero_mask: int) -> None:
        store(shared, dst_index, (0,) * lanes if zero_mask else load(source, src_index, lanes), 0, lanes)

    return copy_async


@inline_ptx(
    "mbarrier.arrive.expect_tx.shared.b64 _, [$3], $2;"
    " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
)
def copy_bulk_and_arrive(
    shared: Memory, dst_index: int, source: Memory, src_index: int, byte_count: int, barriers: Memory, index: int
) -> None:
    """Start one contiguous copy, and arrive at an mbarrier whose phase then also waits for these bytes."""
    count = byte_count // 4
    store(shared, dst_index, load(source, src_index, count), 0, count)
    _simulate_arrival(index)


@inline_ptx("prefetch.global.L1 [$0];")
def prefetch(source: Memory, index: int) -> None:
    """Prefetch the cache line of `source[index]`."""
    load(source, index, 1)
