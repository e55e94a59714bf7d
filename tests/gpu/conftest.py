"""These tests run in GPU mode: on a real GPU if there is one, and otherwise in numba's simulator."""

import pytest

from jitcaffe.devices import open_selected_device
from jitcaffe.kernels.runtime.device_context import use_device


@pytest.fixture(autouse=True)
def cuda_device():
    with use_device(open_selected_device()):
        yield open_selected_device()
