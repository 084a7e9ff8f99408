"""One backend for each kind of device, and the choice of a device by its name."""

import torch

from hotplate.errors import OptionError
from hotplate.residency.backends.accelerator import AcceleratorBackend
from hotplate.residency.backends.base import Backend, GraphKind
from hotplate.residency.backends.cpu import CpuBackend
from hotplate.residency.backends.cuda import CudaBackend
from hotplate.residency.backends.plain import PlainBackend

__all__ = ["BACKENDS", "Backend", "GraphKind", "backend_class", "best_device", "resolve_device"]

# By `torch.device.type`.
BACKENDS: dict[str, type[Backend]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
    "xpu": AcceleratorBackend,
}


def backend_class(device: torch.device) -> type[Backend]:
    """Return the class that drives `device`. A type that is not registered gets plain copies."""
    return BACKENDS.get(device.type, PlainBackend)


def best_device() -> torch.device:
    """Return the current accelerator, or the CPU if there is none."""
    return resolve_device(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def resolve_device(given: str | int | torch.device) -> torch.device:
    """Return the device as its tensors name it, index included. Raise if it cannot be used."""
    try:
        name = given.strip().lower() if isinstance(given, str) else given
        device = torch.device(int(name) if isinstance(name, str) and name.isdecimal() else name)
    except (RuntimeError, TypeError, ValueError) as error:
        raise OptionError(f"device={given!r} is not a device; {_choices()}") from error
    if device.type == "meta":
        raise OptionError(f"device={given!r} holds no data; {_choices()}")
    try:
        return torch.empty(0, device=device).device
    except Exception as error:  # each backend has its own way to say that it is absent
        cause = str(error).strip().splitlines()[0].split(". ")[0]
        raise OptionError(f"device={given!r} is not available ({cause}); {_choices()}") from error


def _choices() -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    present = (
        [f"{found.type}:{i}" for i in range(torch.accelerator.device_count())] if found else []
    )
    return f"use one that is present: {', '.join([*present, 'cpu'])}"
