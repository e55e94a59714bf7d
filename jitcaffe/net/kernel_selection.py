"""Replaces default kernels with those of the `kernels` argument."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitcaffe.errors import DefinitionError, KernelError, add_error_context, format_suggestion
from jitcaffe.net.graph import LayerNode
from jitcaffe.ops.base import Op, OpFunction
from jitcaffe.ops.custom import algorithms
from jitcaffe.ops.custom.implementation import Implementation
from jitcaffe.plan.trace import OpCall

DEFAULT = "default"  # selects the default kernel, which exempts one layer from a wider request

KernelSpec = Implementation | str
KernelScope = str | Op | None  # a layer's name, an op, or all that the kernel can serve
Kernels = (
    KernelSpec | Mapping[Any, KernelSpec | Sequence[KernelSpec]] | Iterable[KernelSpec | tuple[KernelScope, KernelSpec]]
)


class _Request(NamedTuple):
    scope: KernelScope
    kernel: KernelSpec

    def applies_to(self, layer: str, op: Op) -> bool:
        if self.scope not in (None, layer, op):
            return False
        if isinstance(self.kernel, str):
            return self.kernel == DEFAULT or any(candidate.name == self.kernel for candidate in op.named_kernels)
        return algorithms.can_serve_op(self.kernel, op)


def _parse_requests(kernels: Kernels) -> Iterator[_Request]:
    entries: Any = kernels.items() if isinstance(kernels, Mapping) else kernels
    for entry in entries if isinstance(entries, Iterable) and not isinstance(entries, str) else [entries]:
        scope, kernel_specs = entry if isinstance(entry, tuple) and len(entry) == 2 else (None, entry)
        if not isinstance(scope, KernelScope):
            raise DefinitionError(f"the keys of kernels must be layers' names or ops, not {scope!r}")
        for kernel in kernel_specs if isinstance(kernel_specs, list | tuple) else [kernel_specs]:
            if not isinstance(kernel, KernelSpec):
                advice = "declare it with @ops.<op>.<pass>.implementation(), above any @njit"
                raise DefinitionError(f"{kernel!r} is neither a kernel nor a built-in kernel's name; {advice}")
            yield _Request(scope, kernel)


def _create_op_variant(op: Op, kernels: Sequence[KernelSpec]) -> Op:
    """A copy of `op` that runs on `kernels`. For each pass, the last kernel that implements it wins."""
    chosen: dict[str, Implementation] = {}
    parts: list[Implementation] = []  # a GEMM and an im2col work together
    for kernel in kernels:
        if isinstance(kernel, str):
            chosen = {}
            parts = []
            implementations = [candidate for candidate in op.named_kernels if candidate.name == kernel]
        elif kernel.replaced_function.op is op:
            implementations = [kernel]
        else:
            parts.append(kernel)
            implementations = algorithms.compose_gemm_kernels(parts, op)
        chosen |= {str(candidate.replaced_function.writes): candidate for candidate in implementations}

    def substitute(default_pass: OpFunction) -> OpFunction:
        return chosen[str(default_pass.writes)].to_op_function() if str(default_pass.writes) in chosen else default_pass

    variant = copy.copy(op)
    variant.forward = substitute(op.forward)
    variant.backward = list(map(substitute, op.backward))
    return variant


class _LayerKernelSelector:
    """Maps each op call of one layer to a variant with the requested kernels, and records the `used` requests."""

    def __init__(self, requests: Sequence[_Request], layer: str, dtype: np.dtype) -> None:
        self._requests = requests
        self._layer = layer
        self._dtype = dtype
        self._variants: dict[Op, Op] = {}
        self.used: set[_Request] = set()

    def __call__(self, call: OpCall) -> OpCall:
        if call.op not in self._variants:
            applicable = [candidate for candidate in self._requests if candidate.applies_to(self._layer, call.op)]
            self._variants[call.op] = _create_op_variant(call.op, [candidate.kernel for candidate in applicable])
            self.used.update(applicable)
        op = self._variants[call.op]
        for kernel in filter(None, (candidate.kernel for candidate in (op.forward, *op.backward))):
            if unsupported_reason := kernel.unsupported_reason(call.shapes, call.attributes, self._dtype):
                raise KernelError(f"{kernel} cannot run: {unsupported_reason}")
        return call._replace(op=op)


def assign_kernels(kernels: Kernels, nodes: Sequence[LayerNode], source: str) -> None:
    """Assign `kernels` to `nodes`, which have not run yet. An unused request is an error; a per-layer one wins."""
    with add_error_context(source):
        requests = sorted(_parse_requests(kernels), key=lambda request: isinstance(request.scope, str))
    if not requests:
        return
    used: set[_Request] = set()
    known_names = {DEFAULT}
    for node in nodes:
        selector = node.layer._apply_kernel_overrides = _LayerKernelSelector(
            requests, node.param.name, node.layer.dtype
        )
        known_names.update(candidate.name for call in node.reshape().op_calls for candidate in call.op.named_kernels)
        used |= selector.used
    names = [node.param.name for node in nodes]
    for scope, kernel in (request for request in requests if request not in used):
        if isinstance(scope, str) and scope not in names:
            raise DefinitionError(f"{source}: kernels names no layer: '{scope}'{format_suggestion(scope, names)}")
        location = f"layer '{scope}'" if isinstance(scope, str) else f"the layers that use {scope or 'any op'}"
        if isinstance(kernel, str):
            listed_names = ", ".join(sorted(known_names))
            raise KernelError(
                f"{source}: there is no built-in kernel '{kernel}' for {location}; this net has {listed_names}"
            )
        raise KernelError(f"{source}: {kernel} is of no use to {location if scope else 'any layer'}")
