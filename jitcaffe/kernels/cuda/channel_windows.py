"""Formulas over a sum of neighbouring channels, as in local response normalisation."""

from collections.abc import Sequence

from jitcaffe.kernels.cuda.runtime.formulas import TracedFormula, cast_scalar_inputs, trace_formula
from jitcaffe.kernels.cuda.runtime.intrinsics import divmod_u32, is_non_null
from jitcaffe.kernels.cuda.runtime.jit import CudaKernel, Launch, Out, kernel_template
from jitcaffe.kernels.cuda.runtime.threads import get_1d_launch_config, grid_stride_range
from jitcaffe.kernels.descriptors.operands import Input, MatrixView
from jitcaffe.kernels.formula.inline import Formula


@kernel_template
def _create_channel_windows_kernel(term: TracedFormula, formula: TracedFormula) -> CudaKernel:
    evaluate_term = term.compile()
    evaluate = formula.compile()
    scalar_type = formula.dtype.type

    def sum_channel_windows(
        inputs: tuple[Input, ...], outputs: Out[tuple[MatrixView, ...]], rows: int, channels: int, size: int
    ) -> None:
        for index in grid_stride_range(rows * channels):
            row, channel = divmod_u32(index, channels)
            first = channel - size // 2
            window_sum = scalar_type(0)
            for neighbour in range(max(first, 0), min(first + size, channels)):
                window_sum += evaluate_term(inputs, row, neighbour)[0][0]
            results = evaluate((window_sum,) + inputs, row, channel)[0]  # noqa: RUF005  (numba cannot unpack here)
            for output_index in range(len(outputs)):
                if is_non_null(outputs[output_index].start):
                    outputs[output_index].start[row * outputs[output_index].row_stride + channel] = results[
                        output_index
                    ]

    return CudaKernel(sum_channel_windows)


def sum_channel_windows(
    term: Formula,
    formula: Formula,
    rows: int,
    channels: int,
    size: int,
    inputs: Sequence[Input],
    outputs: Sequence[MatrixView],
) -> Launch:
    dtype = outputs[0].start.dtype
    kernel = _create_channel_windows_kernel(
        trace_formula(term, inputs, dtype), trace_formula(formula, [0.0, *inputs], dtype)
    )
    return kernel(
        get_1d_launch_config(rows * channels), cast_scalar_inputs(inputs, dtype), tuple(outputs), rows, channels, size
    )
