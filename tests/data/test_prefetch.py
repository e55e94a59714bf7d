"""The threads that load data."""

import itertools
import os
import subprocess
import sys
import threading

import pytest

from jitcaffe.data.prefetch import Prefetcher
from jitcaffe.data.threads import parallel_map


def create_counting_loader(failing_index=None):
    indices = itertools.count()

    def load(recycled_batch):
        index = next(indices)
        if index == failing_index:
            raise ValueError(index)
        batch = recycled_batch or []
        batch[:] = [index]
        return batch

    return load


@pytest.mark.parametrize("depth", [1, 4])
def test_batches_are_ordered_and_reuse_buffers(depth):
    prefetcher = Prefetcher(create_counting_loader(), depth)
    taken = [(batch := prefetcher.take(), batch[0]) for _ in range(500)]
    assert [index for _, index in taken] == list(range(500))
    assert len({id(batch) for batch, _ in taken}) <= depth + 1


def test_loader_error_is_raised_in_batch_order():
    prefetcher = Prefetcher(create_counting_loader(failing_index=1), 4)
    assert prefetcher.take() == [0]
    with pytest.raises(ValueError, match="1"):
        prefetcher.take()
    assert prefetcher.take() == [2]


def test_deleting_prefetcher_stops_thread():
    prefetcher = Prefetcher(lambda recycled_batch: threading.current_thread(), 2)
    thread = prefetcher.take()
    assert thread is not threading.current_thread() and thread.is_alive()
    del prefetcher
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_continue_after_fork():
    prefetcher = Prefetcher(create_counting_loader(), 3)
    for start in range(0, 100, 10):
        child = os.fork()
        is_correct = False
        try:
            is_correct = [prefetcher.take()[0] for _ in range(10)] == list(range(start, start + 10))
        finally:
            if not child:
                os._exit(not is_correct)
        assert is_correct and os.waitpid(child, 0)[1] == 0


def test_exit_does_not_wait_for_a_long_batch():
    script = """if True:
        import itertools, time
        from jitcaffe.data import prefetch, threads
        prefetch._JOIN_TIMEOUT_SECONDS, sizes = 1000, itertools.count(0, 100_000)
        prefetcher = prefetch.Prefetcher(lambda spare: threads.parallel_map(time.sleep, [0.01] * next(sizes)), 2)
        print(prefetcher.take())
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[]\n", "")


def test_parallel_map_keeps_order_and_raises_the_first_failure():
    assert parallel_map(str, range(100)) == list(map(str, range(100)))
    with pytest.raises(ValueError, match="'first'"):
        parallel_map(int, ["1", "first", "second", "4"])
