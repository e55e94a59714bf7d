"""Times a kernel against the built-in ones."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitcaffe import ops
from jitcaffe.blob import check_float_dtype
from jitcaffe.errors import DefinitionError, KernelError
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.lab.checking import check_cases, require_support
from jitcaffe.lab.kernel_harness import KernelHarness, as_kernel, list_built_in_kernels
from jitcaffe.lab.op_cases import OpCase, create_edge_cases, create_shape_cases, iterate_net_cases
from jitcaffe.lab.peak import Throughput
from jitcaffe.net import Net
from jitcaffe.ops.base import OpFunction
from jitcaffe.ops.cost import count_flops
from jitcaffe.ops.custom.algorithms import compose_gemm_kernels
from jitcaffe.ops.custom.implementation import Implementation
from jitcaffe.tables import Table, escape_control_characters
from jitcaffe.timer import get_synchronized_time

_HEADINGS = "Case", "Kernel", "Compile s", "Median ms", "Spread ms", "Rate", "Of peak", "Throughput-up"
_ROUND_COUNT = 5  # kernels alternate, so that transient machine load does not bias one of them


class Timing(NamedTuple):
    """Times in seconds; `spread` is the interquartile range. An unsupported kernel has only `unsupported_reason`."""

    case: str
    kernel: str
    compile_time: float = 0
    median: float = np.nan
    spread: float = np.nan
    speed: Throughput | None = None
    unsupported_reason: str = ""


class Comparison(list[Timing]):
    """A list of timings that prints as a table."""

    def __repr__(self) -> str:
        rows = []
        default_medians = {timing.case: timing.median for timing in self if timing.kernel == "default"}
        for timing in self:
            if timing.speed:
                times = f"{timing.compile_time:.2f}", f"{timing.median * 1e3:.4f}", f"{timing.spread * 1e3:.4f}"
                speed_up = f"{default_medians[timing.case] / timing.median:.2f}"
                rows.append((timing.case, timing.kernel, *times, *timing.speed.cells(), speed_up))
        notes = [
            f"{timing.case}: {timing.kernel} cannot run: {timing.unsupported_reason}"
            for timing in self
            if timing.unsupported_reason
        ]
        return "\n".join([Table(_HEADINGS, rows, _HEADINGS[2:]).text(), *map(escape_control_characters, notes)])


def compare(
    kernel: Implementation | OpFunction,
    shape: Sequence[Any] | None = None,
    *,
    net: Net | None = None,
    dtype: DTypeLike = np.float32,
    seconds: float = 0.25,
    **params: Any,
) -> Comparison:
    """Check a kernel, then time it and each built-in one of its device for `seconds`.

    The case is a bottom's `shape` with its layer's `params`, or each layer of `net` that the kernel can serve.
    """
    kernel = as_kernel(kernel)
    numpy_dtype = check_float_dtype(dtype)
    if (shape is None) == (net is None) or (params and net):
        raise DefinitionError("compare needs either a shape, with its layer's parameters, or a net")
    cases = list(_iterate_kernel_cases(kernel, net)) if net else []
    if shape is not None:
        for case in create_shape_cases(kernel.replaced_function, shape, params):
            require_support(kernel, case, [numpy_dtype])
            cases.append((kernel, case._replace(layer="x".join(map(str, shape)))))
    if not cases:
        raise KernelError(f"{kernel} is of no use to any layer")
    direct_cases = [case for candidate, case in cases if candidate is kernel]
    check_cases(kernel, [*create_edge_cases(kernel.replaced_function), *direct_cases])
    with use_device(kernel.get_gpu()):
        timings = Comparison()
        for candidate, case in cases:
            timings.extend(_measure_timings(candidate, case, numpy_dtype, seconds))
        return timings


def _iterate_kernel_cases(kernel: Implementation, net: Net) -> Iterator[tuple[Implementation, OpCase]]:
    """Yield (kernel, case) for each use in `net`. GEMM and im2col are timed within the first pass that uses them."""
    candidates = [kernel]
    for op in ops.convolution, ops.inner_product:
        candidates += compose_gemm_kernels([kernel], op)[:1]
    for candidate in candidates:
        candidate.compile_seconds = kernel.compile_seconds
        yield from ((candidate, case) for case in iterate_net_cases(candidate.replaced_function, net))


def _measure_timings(kernel: Implementation, case: OpCase, dtype: np.dtype, seconds: float) -> Iterator[Timing]:
    harnesses: dict[Implementation, KernelHarness] = {}
    if unsupported_reason := kernel.unsupported_reason(case.shapes, case.attributes, dtype):
        yield Timing(case.layer, kernel.name, unsupported_reason=unsupported_reason)
    else:
        harnesses[kernel] = KernelHarness(kernel, case, dtype)
    # If the kernel omits an output, as it may in inference, the built-in kernels omit it too.
    omitted_outputs = [name for name in case.outputs if not kernel.can_write(name)]
    case = case._replace(shapes={name: shape for name, shape in case.shapes.items() if name not in omitted_outputs})
    for other in list_built_in_kernels(case.function):
        if other.lower is kernel.lower:
            continue
        try:
            harnesses[other] = KernelHarness(other, case, dtype)
        except DefinitionError as error:
            yield Timing(case.layer, other.name, unsupported_reason=str(error))
    for harness in harnesses.values():
        harness.executable()  # on a GPU, the second run records the graph
    times: dict[Implementation, list[float]] = {candidate: [] for candidate in harnesses}
    for _ in range(_ROUND_COUNT):
        for candidate, harness in harnesses.items():
            times[candidate] += _measure_durations(harness, seconds / _ROUND_COUNT)
    for candidate, durations in times.items():
        low, median, high = map(float, np.percentile(durations, [25, 50, 75]))
        speed = Throughput.of(count_flops(case.function, case.shapes), case.size, dtype, median)
        yield Timing(case.layer, candidate.name, candidate.compile_seconds.get(dtype, 0), median, high - low, speed)


def _measure_durations(harness: KernelHarness, seconds: float) -> list[float]:
    timestamps = [get_synchronized_time()]
    while len(timestamps) < 2 or timestamps[-1] - timestamps[0] < seconds:
        harness.executable()
        timestamps.append(get_synchronized_time())
    return np.diff(timestamps).tolist()
