"""TRANSITIONAL: import these from `backends`."""

from hotplate.residency.backends import BACKENDS as DRIVERS
from hotplate.residency.backends import best_device, resolve_device
from hotplate.residency.backends.base import Backend as Device
from hotplate.residency.backends.cuda import CudaBackend as Cuda

__all__ = ["DRIVERS", "Cuda", "Device", "best_device", "resolve_device"]
