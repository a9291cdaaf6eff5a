"""NVIDIA GPUs: the driver, and arrays in a device's memory. Nothing is loaded until a device is used."""

from opscript.cuda.driver import CudaError, OutOfMemoryError, device_count, is_available, synchronize

__all__ = ["CudaError", "OutOfMemoryError", "device_count", "is_available", "synchronize"]
