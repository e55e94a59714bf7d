"""The initial values of parameters."""

import math

import numpy as np
import pytest
from google.protobuf import text_format

import jitcaffe
from jitcaffe.errors import DefinitionError
from jitcaffe.layer_types.fillers import fill_blob
from jitcaffe.proto.caffe_pb2 import FillerParameter

SHAPE = (200, 50, 2, 2)  # fan-in 200, fan-out 800


def create_filled_blob(settings, shape=SHAPE, lazily=False):
    blob = jitcaffe.Blob(shape)
    fill_blob(blob, text_format.Parse(settings, FillerParameter()), lazily)
    return blob


@pytest.fixture(autouse=True)
def seed_generator():
    jitcaffe.set_random_seed(0)


@pytest.mark.parametrize(
    ("settings", "mean", "deviation", "is_uniform"),
    [
        ('type: "uniform" min: -1 max: 3', 1, 4 / math.sqrt(12), True),
        ('type: "gaussian" mean: 2 std: 0.5', 2, 0.5, False),
        ('type: "xavier"', 0, math.sqrt(1 / 200), True),
        ('type: "xavier" variance_norm: FAN_OUT', 0, math.sqrt(1 / 800), True),
        ('type: "msra"', 0, math.sqrt(2 / 200), False),
        ('type: "msra" variance_norm: AVERAGE', 0, math.sqrt(2 / 500), False),
    ],
)
def test_filler_has_expected_distribution(settings, mean, deviation, is_uniform):
    standardized = (create_filled_blob(settings).data - mean) / deviation
    assert (standardized.mean(), standardized.std()) == pytest.approx((0, 1), abs=0.02)
    assert (np.abs(standardized).max() < 1.001 * math.sqrt(3)) == is_uniform


@pytest.mark.parametrize("count", [1, 7, 200_001])
def test_gaussian_values_are_normal_and_independent(count):
    draws = np.array([create_filled_blob('type: "gaussian"', [count]).data for _ in range(max(2, 3000 // count))])
    values = np.sort(draws, axis=None)
    expected = [(1 + math.erf(value / math.sqrt(2))) / 2 for value in values]
    assert np.abs(expected - np.arange(values.size) / values.size).max() < 2 / math.sqrt(
        values.size
    )  # Kolmogorov-Smirnov test
    for lag in {1, (count + 1) // 2, 1 << 15, 1 << 16} & set(range(count)):
        early, late = (np.square(part).ravel() for part in (draws[:, :-lag], draws[:, lag:]))
        assert abs(np.corrcoef(early, late)[0, 1]) < 4 / math.sqrt(early.size)


def test_constant_filler_sets_value():
    assert (create_filled_blob("value: 2.5").data == 2.5).all()


def test_sparse_sets_mean_nonzero_count_per_input():
    assert np.count_nonzero(create_filled_blob('type: "gaussian" sparse: 20').data, axis=0).mean() == pytest.approx(
        20, abs=1
    )


def test_positive_unitball_rows_sum_to_one():
    values = create_filled_blob('type: "positive_unitball"').data
    assert values.min() > 0 and values.std() > 0
    np.testing.assert_allclose(values.sum(axis=(1, 2, 3)), 1, rtol=1e-5)


@pytest.mark.parametrize("tent", [[0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear_filler_is_outer_product_of_tents(tent):
    assert (create_filled_blob('type: "bilinear"', (2, 1, len(tent), len(tent))).data == np.outer(tent, tent)).all()


def test_lazy_fill_is_independent_of_read_order():
    first = [create_filled_blob('type: "gaussian"', (5,)).data.tolist() for _ in range(2)]
    jitcaffe.set_random_seed(0)
    later = [create_filled_blob('type: "gaussian"', (5,), lazily=True) for _ in range(2)]
    assert first[0] != first[1] and [blob.data.tolist() for blob in reversed(later)] == first[::-1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('type: "gausian"', "did you mean 'gaussian'"),
        ('type: "xavier" sparse: 3', "sparse needs"),
        ('type: "bilinear"', "4 axes"),
        ('type: "uniform" min: 2', "above its max"),
        ('type: "gaussian" std: -1', "negative"),
    ],
)
def test_invalid_filler_raises_before_lazy_fill(settings, cause):
    with pytest.raises(DefinitionError, match=cause):
        create_filled_blob(settings, (2, 3), lazily=True)
