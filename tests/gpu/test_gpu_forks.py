"""The GPU kernels of the forks' layers against the CPU's. A real GPU gets the shapes of real detectors."""

import numpy as np
import pytest
from layer_cases import detection, forks
from layer_cases.case_types import Case, Values, create_constant, create_uniform
from layer_harness import CaseHarness, assert_close

from jitcaffe.errors import DataError
from jitcaffe.kernels.cpu.forks import suppression
from jitcaffe.kernels.cpu.runtime.executable import CpuExecutable, iterate_kernel_calls
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.device_buffer import DeviceBuffer
from jitcaffe.kernels.runtime.device_context import use_device
from jitcaffe.net import get_graph

MAP_SIZE = (5, 6) if IS_SIMULATED else (38, 63)
REGION_COUNT = 9 if IS_SIMULATED else 300
FEATURE_STRIDE = 16
IMAGE_SIZE = tuple(FEATURE_STRIDE * size for size in MAP_SIZE)
SCALE = f"spatial_scale: {1 / FEATURE_STRIDE}"
ROI_PARAMETERS = f"roi_pooling_param {{ pooled_h: 3 pooled_w: 7 {SCALE} }}"
PSROI_PARAMETERS = f"psroi_pooling_param {{ output_dim: 2 group_size: 3 {SCALE} }}"
RUN_COUNT = 3  # direct launches, graph capture and graph replay


def create_regions(region_count):
    """Regions of two images that overlap, are smaller than a bin, are reversed, or extend beyond the image."""

    def draw(random):
        corners = random.uniform(-0.2, 0.9, (region_count, 2))
        sizes = random.uniform(-0.1, 0.8, (region_count, 2))
        boxes = np.hstack([corners, corners + sizes]) * np.tile(IMAGE_SIZE[::-1], 2)
        return np.hstack([random.integers(0, 2, (region_count, 1)), boxes])

    return Values((region_count, 5), draw)


def create_unpooling_case(shape):
    """Its mask has many duplicates in the odd channels, and none in the even ones."""

    def draw(random):
        mask = forks.create_masks(shape, 4 * shape[2] * shape[3]).draw(random)
        mask[:, 1::2] %= 5
        return mask

    return Case("Upsample", "", [shape, Values(shape, draw)])


def run_passes(harness):
    return harness.forward()[0], harness.backward()[0]


def assert_matches_cpu(case, dtype, tolerance):
    with use_device(None):
        expected = run_passes(CaseHarness(case, dtype))
    harness = CaseHarness(case, dtype)
    first_run, *later_runs = (run_passes(harness) for _ in range(RUN_COUNT))
    for name, actual, reference in zip(("top", "gradient"), first_run, expected, strict=True):
        assert_close(actual, reference, tolerance, name)
    for later_run in later_runs:
        for actual, first in zip(later_run, first_run, strict=True):
            np.testing.assert_array_equal(actual, first)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("channel_count", [3, 8] if IS_SIMULATED else [37, 256])
def test_roi_pooling_is_bitwise_equal_to_the_cpu(channel_count, dtype):
    """Rounded inputs give ties, of which both devices must choose the first."""
    shape = (2, channel_count, *MAP_SIZE)
    maps = Values(shape, lambda random: random.normal(size=shape).round())
    assert_matches_cpu(Case("ROIPooling", ROI_PARAMETERS, [maps, create_regions(REGION_COUNT)]), dtype, 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_psroi_pooling_matches_the_cpu_and_is_deterministic(dtype, tolerance):
    case = Case("PSROIPooling", PSROI_PARAMETERS, [(2, 18, *MAP_SIZE), create_regions(REGION_COUNT)])
    assert_matches_cpu(case, dtype, tolerance)


@pytest.mark.parametrize(("layer_type", "parameters"), [("ROIPooling", forks.ROI), ("PSROIPooling", forks.PSROI)])
def test_empty_region_list_gives_zero_gradient(layer_type, parameters):
    top, gradient = run_passes(
        CaseHarness(Case(layer_type, parameters, [forks.MAP_SHAPE, create_regions(0)]), np.float32)
    )
    assert top.size == 0
    np.testing.assert_array_equal(gradient, np.zeros(forks.MAP_SHAPE))


def test_replayed_pass_reads_new_regions():
    case = Case("ROIPooling", ROI_PARAMETERS, [(2, 4, *MAP_SIZE), create_regions(REGION_COUNT)])
    gpu_harness, cpu_harness = CaseHarness(case, np.float32), CaseHarness(case, np.float32)
    for seed in range(5):
        regions = create_regions(REGION_COUNT).draw(np.random.default_rng(seed))
        gpu_harness.inputs[1][...] = cpu_harness.inputs[1][...] = regions
        with use_device(None):
            expected = run_passes(cpu_harness)
        for actual, reference in zip(run_passes(gpu_harness), expected, strict=True):
            np.testing.assert_array_equal(actual, reference)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unpooling_stores_the_last_duplicate_as_the_cpu_does(dtype):
    assert_matches_cpu(create_unpooling_case((2, 3, 3, 4) if IS_SIMULATED else (2, 67, 45, 60)), dtype, 0)


def test_unpooling_downloads_only_the_result_of_the_mask_check(monkeypatch):
    harness = CaseHarness(create_unpooling_case((2, 3, 3, 4)), np.float32)
    harness.forward()
    assert harness.input_blobs[1].gpu_data.size == 72  # the GPU now has the only current copy of the mask
    download, downloaded_sizes = DeviceBuffer.download, []

    def record_download(mirror, array):
        downloaded_sizes.append(array.size)
        download(mirror, array)

    monkeypatch.setattr(DeviceBuffer, "download", record_download)
    harness.net._forward(0, len(harness.net.layers) - 1)
    assert downloaded_sizes == [1]


@pytest.mark.parametrize("error_case", [row for row in forks.ERROR_CASES if row.error is DataError], ids=str)
def test_invalid_region_or_mask_raises_data_error(error_case):
    with pytest.raises(DataError, match=error_case.message):
        CaseHarness(error_case, np.float32).forward()


def create_decoding_cases():
    prior_count = 20 if IS_SIMULATED else 8732
    proposal_bottoms = [
        (2, 18, *MAP_SIZE),
        create_uniform((2, 36, *MAP_SIZE), -0.5, 0.5),
        create_constant([[*IMAGE_SIZE, 1]] * 2),
    ]
    ssd_bottoms = [(2, 4 * prior_count), (2, 3 * prior_count), detection.create_random_priors(prior_count)]
    return [
        detection.create_detection_case("code_type: CENTER_SIZE clip: true nms_param { top_k: 5 }", ssd_bottoms),
        Case(
            "Proposal",
            "proposal_param { pre_nms_topn: 5 min_size: 0 }",
            proposal_bottoms,
            **detection.DETECTION_OPTIONS,
        ),
        detection.create_yolo_case(f"{detection.YOLO} gaussian_box: true", [(2, 22, *MAP_SIZE), (2, 22, 2, 3)]),
    ]


def decode_boxes(case):
    """The outputs of the layer's decoding ops. Suppression is not compared, as rounding can change its selection."""
    harness = CaseHarness(case, np.float32)
    op_calls = get_graph(harness.net).nodes[-1].reshape().op_calls
    decodings = [op_call for op_call in op_calls if op_call.op.name.startswith("decode_")]
    assert decodings
    harness.forward()
    return [
        blob.read().copy() for op_call in decodings for blob in op_call.select_operands(op_call.op.outputs).values()
    ]


@pytest.mark.parametrize("case", create_decoding_cases(), ids=lambda case: case.type)
def test_decoded_boxes_match_the_cpu(case):
    with use_device(None):
        expected = decode_boxes(case)
    for actual, reference in zip(decode_boxes(case), expected, strict=True):
        assert_close(actual, reference, 1e-5, "decoded values")


@pytest.mark.parametrize(
    "case",
    {(case.type, len(case.bottoms)): case for case in (*forks.CASES, *detection.CASES)}.values(),
    ids=lambda case: f"{case.type}-{len(case.bottoms)}",
)
def test_only_suppression_runs_cpu_kernels(case, monkeypatch):
    original_init = CpuExecutable.__init__
    modules = set()

    def record_modules(executable, *arguments):
        original_init(executable, *arguments)
        modules.update(call.kernel.function.__module__ for call in iterate_kernel_calls(executable.steps))

    harness = CaseHarness(case, np.float32)
    monkeypatch.setattr(CpuExecutable, "__init__", record_modules)
    harness.forward()
    if case.has_gradient:
        harness.backward()
    assert modules == ({suppression.__name__} if case.is_data_shaped else set())
