"""The one `CudaDevice` of each GPU, or of the simulator."""

from functools import cache

from jitcaffe.errors import ResourceError
from jitcaffe.kernels.cuda.runtime import IS_SIMULATED
from jitcaffe.kernels.cuda.runtime.device import CudaDevice, check_not_forked, get_device_count
from jitcaffe.kernels.cuda.runtime.simulator import SimulatedDevice


def open_device(number: int) -> CudaDevice:
    check_not_forked()
    return _open_device_once(number)


@cache
def _open_device_once(number: int) -> CudaDevice:
    if number >= (count := get_device_count()):
        available = "only GPU 0" if count == 1 else f"GPUs 0 to {count - 1}"
        raise ResourceError(f"there is no GPU {number}: this machine has {available}")
    return SimulatedDevice(number) if IS_SIMULATED else CudaDevice(number)
