"""The device-neutral runtime: buffers, steps, the workspace, the disk cache and the thread's device."""
