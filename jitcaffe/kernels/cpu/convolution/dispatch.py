"""Algorithm selection for the forward, backward-data and backward-weights passes of a convolution."""

import math
import operator

from jitcaffe.errors import DefinitionError
from jitcaffe.kernels.composites import convolve_phases, pad_image
from jitcaffe.kernels.cpu.convolution import depthwise, direct, winograd
from jitcaffe.kernels.cpu.copy import copy_strided
from jitcaffe.kernels.descriptors.epilogue import Epilogue
from jitcaffe.kernels.descriptors.geometry import ConvolutionDescriptor, Phase, WeightSource, iterate_phases
from jitcaffe.kernels.runtime.memory import Pointer
from jitcaffe.kernels.runtime.steps import Step

_MEMORY_BYTES_PER_CYCLE = 4.0  # weights are assumed not to stay in cache from one pass to the next
_MAX_DILATION_PHASES = 64
_WEIGHT_TRANSFORM_CYCLES = 0.7  # per transformed weight


def _estimate_total_cycles(
    compute_cycles: float, weight_count: int, itemsize: int, has_constant_weights: bool
) -> float:
    """Computation overlaps mostly with loading the weights. Weights that change are packed on every pass."""
    load_cycles = weight_count * itemsize / _MEMORY_BYTES_PER_CYCLE
    packing_cycles = 0 if has_constant_weights else weight_count * _WEIGHT_TRANSFORM_CYCLES
    return max(compute_cycles, load_cycles) + 0.25 * min(compute_cycles, load_cycles) + packing_cycles


def _choose_winograd_config(
    descriptor: ConvolutionDescriptor, algorithm: str | None, has_constant_weights: bool
) -> winograd.WinogradConfig | None:
    """The fastest Winograd configuration, or None if direct convolution is requested or estimated to be faster."""
    if algorithm == "direct":
        return None
    max_side = winograd.DEFAULT_MAX_SIDE + 1 if has_constant_weights else winograd.DEFAULT_MAX_SIDE
    configs = [config for config in winograd.iterate_configs(descriptor) if config.side <= max_side]
    if not configs:
        if algorithm == "winograd":
            raise DefinitionError("Winograd convolution needs a 2-D kernel of 2 to 7 taps, stride 1 and few groups")
        return None

    filters = descriptor.filters
    itemsize = descriptor.y.start.dtype.itemsize
    costs = [
        _estimate_total_cycles(config.estimate_cycles(), config.weight_count, itemsize, has_constant_weights)
        for config in configs
    ]
    weight_count = filters.groups * filters.outputs * filters.inputs * filters.taps
    direct_cost = _estimate_total_cycles(
        direct.estimate_cycles(descriptor), weight_count, itemsize, has_constant_weights
    )
    if algorithm == "winograd" or min(costs) < 0.9 * direct_cost:
        return configs[costs.index(min(costs))]
    return None


def _split_dilated_winograd(
    descriptor: ConvolutionDescriptor, has_constant_weights: bool
) -> list[winograd.WinogradConfig]:
    """One undilated convolution per dilation phase of `descriptor`, or none unless Winograd is faster for them."""
    dilations = [window.dilation for window in descriptor.windows]
    if any(window.stride > 1 for window in descriptor.windows):
        return []
    if not 1 < math.prod(dilations) <= _MAX_DILATION_PHASES or any(map(operator.gt, dilations, descriptor.x.sizes)):
        return []
    phases = list(descriptor.split_by_dilation())
    config = _choose_winograd_config(phases[0], None, has_constant_weights)
    return [config._replace(descriptor=phase) for phase in phases] if config else []


def convolution_forward(
    descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, algorithm: str | None = None
) -> list[Step]:
    if not descriptor.y.pixels:
        return []
    if algorithm is None and depthwise.supports_descriptor(descriptor):
        return depthwise.lower_forward(descriptor, weights, epilogue)
    if config := _choose_winograd_config(descriptor, algorithm, weights.is_constant):
        return winograd.lower_forward(config, weights, epilogue)
    if algorithm is None and (configs := _split_dilated_winograd(descriptor, weights.is_constant)):
        steps: list[Step] = []
        for config in configs:
            y_offset = config.descriptor.y.start.offset - descriptor.y.start.offset
            steps += winograd.lower_forward(config, weights, epilogue._replace(residual=epilogue.residual + y_offset))
        return steps
    return direct.lower_forward(descriptor, weights, epilogue)


def convolution_backward_data(
    descriptor: ConvolutionDescriptor, weights: WeightSource, epilogue: Epilogue, algorithm: str | None = None
) -> list[Step]:
    """A transposed convolution, as one forward convolution for each phase of the stride."""
    stride_phases = list(iterate_phases(descriptor.windows, descriptor.filters, descriptor.x.sizes))
    nonempty_phases = [phase for phase in stride_phases if phase.filters.taps]
    padding_steps = list[Step]()
    if len(nonempty_phases) > 1 and not depthwise.supports_descriptor(descriptor):  # one padded copy serves every phase
        axes = range(len(descriptor.windows))
        pads = [max(0, *(phase.windows[axis].pad for phase in nonempty_phases)) for axis in axes]
        ends = [max(phase.windows[axis].get_input_end(phase.sizes[axis]) for phase in nonempty_phases) for axis in axes]
        padded_y, padding_steps = pad_image(copy_strided, descriptor.y, pads, ends)
        descriptor = descriptor._replace(y=padded_y)
        stride_phases = [_subtract_padding(phase, pads) for phase in stride_phases]
    return padding_steps + convolve_phases(convolution_forward, descriptor, stride_phases, weights, epilogue, algorithm)


def _subtract_padding(phase: Phase, pads: list[int]) -> Phase:
    pairs = zip(phase.windows, pads, strict=True)
    return phase._replace(windows=tuple(window._replace(pad=window.pad - pad) for window, pad in pairs))


def convolution_backward_weights(
    descriptor: ConvolutionDescriptor, gradient: Pointer, algorithm: str | None = None
) -> list[Step]:
    if algorithm is None and depthwise.supports_descriptor(descriptor):
        return depthwise.lower_backward_weights(descriptor, gradient)
    if descriptor.y.pixels and (config := _choose_winograd_config(descriptor, algorithm, has_constant_weights=False)):
        return winograd.lower_backward_weights(config, gradient)
    return direct.lower_backward_weights(descriptor, gradient)
