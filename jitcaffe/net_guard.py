"""The guard around every use of a net or its blobs. It excludes other threads, and counts failed allocations."""

import os
from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any, cast

from jitcaffe.errors import ConcurrencyError

# The thread that is inside each guard. Unlike a lock, this tells an exception handler whether it must release.
_owner_threads: "dict[NetGuard, int]" = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_owner_threads.clear)  # the owners do not exist in the child


def exclusive[F: Callable[..., Any]](method: F) -> F:
    """Run `method` as the owner of its instance's `_guard`, a `NetGuard`."""

    @wraps(method)
    def run_as_owner(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        guard = self._guard
        thread_id = get_ident()
        if _owner_threads.get(guard) == thread_id:
            return method(self, *args, **kwargs)
        # The acquisition and the release are both inside `try`, as a KeyboardInterrupt may arrive at either.
        try:
            if _owner_threads.setdefault(guard, thread_id) != thread_id:
                raise guard.create_error()
            result = method(self, *args, **kwargs)
            _owner_threads.pop(guard, None)
        except BaseException as error:
            if _owner_threads.get(guard) == thread_id:
                del _owner_threads[guard]
            if isinstance(error, MemoryError):
                guard.allocation_failure_count += 1
            raise
        return result

    return cast(F, run_as_owner)


class NetGuard:
    """Admits one thread at a time, re-entrantly, and raises in any other. `label` names the net in that error."""

    def __init__(self, label: str = "net") -> None:
        self._label = label
        self.allocation_failure_count = 0  # when it increases, the net releases its cached memory
        self.is_in_python_layer = False  # which may use its blobs from threads of its own

    @property
    def _guard(self) -> "NetGuard":
        return self

    @exclusive
    def run[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` as the owner of this guard."""
        return function(*args, **kwargs)

    def access_blob[T](self, access: Callable[[], T]) -> T:
        """Call `access`, which may allocate, unless another thread is running the net."""
        thread_id = get_ident()
        if _owner_threads.get(self, thread_id) != thread_id and not self.is_in_python_layer:
            raise self.create_error()
        try:
            return access()
        except MemoryError:
            self.allocation_failure_count += 1
            raise

    def create_error(self) -> ConcurrencyError:
        advice = "serialize the calls with a lock, or give each thread its own copy.deepcopy of the net"
        return ConcurrencyError(f"{self._label}: the net is in use by another thread; {advice}")
