"""The kernels that dominate a net's time, each in isolation, with operands in its preferred layout."""

import numpy as np
import pytest

import jitcaffe
from jitcaffe import ops
from jitcaffe.errors import DefinitionError
from jitcaffe.lab.kernel_harness import KernelHarness, list_built_in_kernels
from jitcaffe.lab.loading import load_kernels
from jitcaffe.lab.op_cases import create_shape_cases

FLOAT32 = np.dtype(np.float32)
FEATURE_SHAPE = (8, 64, 56, 56)


def create_convolution_case(shape, num_output, kernel_size, **params):
    return (
        ops.convolution,
        shape,
        {"num_output": num_output, "kernel_size": kernel_size, "pad": kernel_size // 2, **params},
    )


CASES = {
    "conv-7x7-first": create_convolution_case((1, 3, 224, 224), 64, 7, stride=2),
    "conv-3x3-early": create_convolution_case((1, 64, 56, 56), 64, 3),
    "conv-3x3-late": create_convolution_case((1, 512, 7, 7), 512, 3),
    "conv-3x3-batch": create_convolution_case((8, 128, 28, 28), 128, 3),
    "conv-5x5": create_convolution_case((1, 96, 27, 27), 256, 5, group=2),
    "conv-1x1": create_convolution_case((1, 1024, 14, 14), 256, 1),
    "conv-depthwise": create_convolution_case((1, 128, 56, 56), 128, 3, group=128),
    "inner-product-1": (ops.inner_product, (1, 4096), {"num_output": 4096}),
    "inner-product-64": (ops.inner_product, (64, 2048), {"num_output": 1000}),
    "gemm-small": (ops.gemm, (64, 64, 64), {}),
    "gemm-large": (ops.gemm, (512, 784, 1152), {}),
    "im2col": (ops.im2col, (1, 64, 56, 56), {"kernel_size": 3, "pad": 1}),
    "max-pool": (ops.max_pool, (1, 64, 112, 112), {"kernel_size": 3, "stride": 2}),
    "average-pool": (ops.average_pool, (1, 192, 35, 35), {"kernel_size": 3, "pad": 1}),
    "relu-small": (ops.relu, (1, 32, 14, 14), {}),
    "relu-large": (ops.relu, FEATURE_SHAPE, {}),
}


def should_benchmark(name, kernel):
    """Algorithms other than the default are timed only on the cases in which they are competitive."""
    return kernel.name == "default" or (name in ("conv-3x3-early", "conv-3x3-late", "conv-3x3-batch", "conv-5x5"))


def pytest_generate_tests(metafunc):
    user_kernels = [
        kernel for _, kernel in load_kernels(metafunc.config.getoption("kernel")) if not isinstance(kernel, str)
    ]
    covered_ops = {op for op, _, _ in CASES.values()}
    cases = CASES | {
        op.name: (op, FEATURE_SHAPE, {})
        for op in (kernel.replaced_function.op for kernel in user_kernels)
        if op not in covered_ops
    }
    test_params = []
    for name, (op, shape, params) in cases.items():
        for function in op.forward, *op.backward:
            group = f"{name}-{str(function).rpartition('.')[2]}"
            kernels = [kernel for kernel in list_built_in_kernels(function) if should_benchmark(name, kernel)]
            matching_user_kernels = [
                kernel for kernel in user_kernels if str(kernel.replaced_function) == str(function)
            ]
            test_params += [
                pytest.param(group, kernel, shape, params, kernel in matching_user_kernels, id=f"{group}-{kernel.name}")
                for kernel in kernels + matching_user_kernels
            ]
    metafunc.parametrize("group, kernel, shape, params, is_user_kernel", test_params)


def test_kernel(benchmark, group, kernel, shape, params, is_user_kernel):
    try:
        case = create_shape_cases(kernel.replaced_function, shape, params)[0]
    except DefinitionError as error:
        if not is_user_kernel:
            raise
        pytest.skip(f"CASES needs an entry for {kernel.replaced_function.op}: {error}")
    if reason := kernel.unsupported_reason(case.shapes, case.attributes, FLOAT32):
        pytest.skip(reason)
    if is_user_kernel:
        jitcaffe.check(kernel, shape, **params)
    benchmark.group = group
    benchmark(KernelHarness(kernel, case, FLOAT32).executable)
