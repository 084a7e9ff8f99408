"""Saying in one line, for the report, what went wrong."""

from hotplate.programs.arguments import Uncompilable


def reason_for(error: BaseException, stage: str) -> str:
    if isinstance(error, Uncompilable):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{stage} failed with {type(error).__name__}: {first_line[:200]}"
