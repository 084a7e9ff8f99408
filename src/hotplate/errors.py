"""The errors and the warning that hotplate raises. Each message gives a cause and a remedy."""

import difflib
from collections.abc import Iterable


class HotplateError(Exception):
    """Base of hotplate's own errors. Those of torch, diffusers and user code pass through."""


class OptionError(HotplateError, ValueError):
    """An option, or its value, is not understood."""


class ToolchainError(HotplateError):
    """A program must be built, and something that the build needs is missing."""


class CacheError(HotplateError):
    """A program must be stored, and the cache cannot be written."""


class BudgetError(HotplateError):
    """The work does not fit in the device's memory, even with every weight streamed."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class BundleError(HotplateError):
    """A bundle cannot be written or read, or lacks what was asked of it."""


class LoraError(HotplateError, ValueError):
    """A LoRA cannot be read, or does not fit the pipeline."""


class WeightEditError(HotplateError, RuntimeError):
    """A hook or custom code wrote to a quantized weight while its module ran."""

    def __init__(self, *_: object) -> None:  # unpickling passes the message back
        super().__init__(
            "a quantized weight cannot be edited while its module is running; "
            "edit it between calls, or exclude its layer from quantization"
        )


class HotplateWarning(UserWarning):
    """hotplate took a slower path, or one that changes the image. `report` has the details."""


def bad_number(name: str, value: object, wanted: str) -> OptionError:
    """Return the error for a value that is not the number that `wanted` describes."""
    fault = "is text and not a number" if isinstance(value, str) else "is out of range"
    return OptionError(f"{name}={value!r} {fault}; give {wanted}")


def closest_name(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is most likely a misspelling of, if any."""
    spellings = {each.casefold(): each for each in known}
    close = difflib.get_close_matches(name.strip().casefold(), spellings, n=1)
    return spellings[close[0]] if close else None


def summary(error: BaseException) -> str:
    """Return the first line of a library's error, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__


def named(keys: Iterable[str]) -> str:
    """Return the first of some names and a count of the others, for a message."""
    first, *others = sorted(keys)
    return f"{first!r} and {len(others)} more" if others else repr(first)
