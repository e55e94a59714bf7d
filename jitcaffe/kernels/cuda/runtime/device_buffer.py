"""A device's copy of a buffer, and the transfers that keep it current."""

import weakref

import numpy as np
from numba import cuda

from jitcaffe.kernels.cuda.runtime.commands import Command, CopyCommand, EventCommand
from jitcaffe.kernels.cuda.runtime.dependencies import Operation
from jitcaffe.kernels.cuda.runtime.device import CudaDevice, DeviceArray
from jitcaffe.kernels.cuda.runtime.launch_queue import GraphSegment
from jitcaffe.kernels.runtime.memory import Buffer, Pointer

_MAX_DIRECT_UPLOADS = 2  # a buffer that is uploaded more often is treated as a per-pass input
_MAX_INLINE_BYTES = 1 << 16  # up to this size, the driver inlines a copy into the stream without blocking


class _StagingBuffer:
    """Uploads through pinned memory on a separate stream, so that the transfer overlaps the running pass."""

    def __init__(self, device: CudaDevice, dst: DeviceArray) -> None:
        self._device = device
        self._pinned = cuda.pinned_array(dst.size, dst.dtype)
        self._device_staging = device.allocate(dst.size, dst.dtype)  # the running pass may still read `dst`
        self._transfer_done = device.create_event()
        self._move_done = device.create_event()
        staging_address = device.get_address(self._device_staging)
        transfer = CopyCommand(staging_address, self._pinned.ctypes.data, dst.nbytes)
        self._transfer_commands: list[Command] = [transfer, EventCommand(self._transfer_done)]
        move = CopyCommand(device.get_address(dst), staging_address, dst.nbytes)
        self._move_commands: list[Command] = [move, EventCommand(self._move_done)]

    def upload(self, values: np.ndarray) -> None:
        self._move_done.synchronize()
        self._pinned[:] = values
        self._device.start_commands(self._transfer_commands, self._device.upload_stream)
        self._transfer_done.wait(self._device.stream)
        self._device.start_commands(self._move_commands)


class DeviceBuffer:
    """The copy of a host buffer on one device."""

    def __init__(self, device: CudaDevice, array: DeviceArray) -> None:
        self.device = device
        self.array = array
        self.is_current = False
        self.address = device.get_address(array)
        self.region = self.address, self.address + array.nbytes
        self._last_copy: tuple[weakref.ref[DeviceBuffer], DeviceArray, GraphSegment] | None = None
        self._upload_count = 0
        self._staging: _StagingBuffer | None = None

    def download(self, array: np.ndarray) -> None:
        if array.size:
            with self.device:
                self.device.queue.flush()
                self.device.start_commands([CopyCommand(array.ctypes.data, self.address, array.nbytes)])
                self.device.stream.synchronize()

    def copy(self) -> "DeviceBuffer":
        """Duplicate on the device. Solvers copy weights at each update, so a released copy's memory is reused."""
        with self.device:
            if self._last_copy and self._last_copy[0]() is None:
                _, array, segment = self._last_copy
                duplicate = DeviceBuffer(self.device, array)
            else:
                array = self.device.allocate(self.array.size, self.array.dtype)
                duplicate = DeviceBuffer(self.device, array)
                command = CopyCommand(duplicate.address, self.address, array.nbytes)
                segment = GraphSegment([Operation(command, [self.region], [duplicate.region])], (self.array, array))
            self.device.queue.submit(segment)
        duplicate.is_current = True
        self._last_copy = weakref.ref(duplicate), array, segment
        return duplicate

    def refresh(self, buffer: Buffer) -> None:
        """Upload the current contents of `buffer`."""
        self.device.queue.flush_users_of(self.address)
        if buffer.is_unallocated or not buffer.count:
            self.device.clear(self.array)
        elif self._upload_count < _MAX_DIRECT_UPLOADS or self.array.nbytes <= _MAX_INLINE_BYTES:
            self._upload_count += 1
            self._upload_directly(buffer.read())
        else:
            self._staging = self._staging or _StagingBuffer(self.device, self.array)
            self._staging.upload(buffer.read())
        self.is_current = True

    def _upload_directly(self, values: np.ndarray) -> None:
        self.device.start_commands([CopyCommand(self.address, values.ctypes.data, values.nbytes)])
        if values.nbytes > _MAX_INLINE_BYTES:
            self.device.stream.synchronize()  # the host may write to its array as soon as this returns


class AsyncDownload:
    """Reads one element as soon as the device has computed it, without waiting for the work that is queued after it."""

    def __init__(self, device: CudaDevice, src: Pointer) -> None:
        self._device = device
        with device:
            device_buffer = get_device_buffer(src.buffer, device)
            self._pinned = cuda.pinned_array(1, src.dtype)
            self._transfer_done = device.create_event()
        address = self._pinned.ctypes.data
        byte_count = self._pinned.nbytes
        pinned_region = address, address + byte_count
        copy = CopyCommand(address, device_buffer.address + src.offset * byte_count, byte_count)
        operations = [
            Operation(copy, [device_buffer.region], [pinned_region]),
            Operation(EventCommand(self._transfer_done), [pinned_region], []),
        ]
        self._segment = GraphSegment(operations, (device_buffer.array, self._pinned))

    def start(self) -> None:
        with self._device:
            self._device.queue.submit(self._segment)

    def wait(self) -> float:
        with self._device:
            self._device.queue.flush()
            self._transfer_done.synchronize()
        return float(self._pinned[0])


def get_device_buffer(buffer: Buffer, device: CudaDevice) -> DeviceBuffer:
    """The copy of `buffer` on `device`, which is allocated on first use."""
    for device_buffer in buffer.device_buffers:
        if isinstance(device_buffer, DeviceBuffer) and device_buffer.device is device:
            return device_buffer
    device_buffer = DeviceBuffer(device, device.allocate(buffer.count, buffer.dtype))
    buffer.device_buffers = (*buffer.device_buffers, device_buffer)
    Buffer.any_has_device_buffers = True
    return device_buffer


def export_array(buffer: Buffer, device: CudaDevice, shape: tuple[int, ...]) -> DeviceArray:
    """Synchronize, and return `buffer` as a device array that users may read and write on any stream."""
    with device:
        device_buffer = get_device_buffer(buffer, device)
        if not device_buffer.is_current:
            device_buffer.refresh(buffer)
        buffer.mark_device_write(device_buffer)
        device.synchronize()
        return device.create_array_view(device_buffer.array, 0, buffer.dtype, shape)
