"""What a client is told when its request is refused or fails."""

import logging
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from hotplate.errors import HotplateError, closest_name

log = logging.getLogger("hotplate.serve")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST_QUOTE = 80


class ApiError(HotplateError):
    """An HTTP status, and the fields of OpenAI's error object."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)  # all of them, so that Ray can pickle it
        self.status, self.message, self.param, self.code = status, message, param, code

    def __str__(self) -> str:
        return self.message

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": self.message, "type": _TYPES.get(self.status, usual)}
        return {"error": fields | {"param": self.param, "code": self.code}}


def quoted(value: object) -> str:
    """Return a client's input as one short line, for a message."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def suggestion(name: str, known: Iterable[str], otherwise: str = "check it, or drop it") -> str:
    """Return the remedy for an unknown name."""
    close = closest_name(name[:_LONGEST_QUOTE], known)
    return f"did you mean {close!r}?" if close else otherwise


def first_fault(error: ValidationError, known: Iterable[str]) -> tuple[str, str]:
    """Return the name of a field that pydantic refused, and a message about it."""
    # A misspelt name explains the missing one that comes with it.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    name = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return name, f"{quoted(name)} is not known; {suggestion(str(fault['loc'][-1]), known)}"
    if fault["type"] == "missing":
        return name, f"{name} is missing; add it"
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
        if isinstance(fault["ctx"]["error"], HotplateError):
            return name, cause
    else:
        cause = fault["msg"].replace("Input", "it", 1)
    return name, f"{name}={quoted(fault['input'])} is not understood; {cause}"
