"""Reading a request's fields from JSON or from a form."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message

from hotplate.serve.errors import ApiError
from hotplate.sizes import format_bytes

_FILES = ("image", "mask")
# A client that has lost its network would keep its place in the queue, and delay SIGTERM.
STALL_SECONDS = 60.0


def limited(request: Request, limit: int, reserve: Callable[[int], None]) -> Request:
    """Return `request` with a limit on its body's size, and on how long the body may stall.

    `reserve` is told the body's size as soon as that is known, and may refuse it.
    """

    # Starlette's own limit answers in plain text, which OpenAI's clients cannot explain.
    def admit(nbytes: int) -> None:
        if nbytes > limit:
            message = f"the request is larger than {format_bytes(limit)}; send a smaller file"
            raise ApiError(413, message, code="request_too_large")
        reserve(nbytes)

    admit(int(request.headers.get("content-length", 0)))
    received = 0

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout(STALL_SECONDS):
                event = await request.receive()
        except TimeoutError as error:
            stalled = f"no more of the body came for {STALL_SECONDS:g} seconds; send it again"
            raise ApiError(408, stalled, code="request_timeout") from error
        received += len(event.get("body", b""))
        admit(received)
        return event

    return Request(request.scope, receive)


async def generation_fields(request: Request) -> dict[str, Any]:
    """Read the JSON body of /v1/images/generations."""
    fields = _json(await request.body(), "the body")
    if not isinstance(fields, dict):
        raise ApiError(400, 'the body is not a JSON object; send {"prompt": "..."}')
    for name in (*_FILES, "strength"):
        if fields.get(name) is not None:
            raise ApiError(400, f"{name} belongs to an edit; post it to /v1/images/edits", name)
    return fields


async def edit_fields(request: Request) -> dict[str, Any]:
    """Read the form of /v1/images/edits."""
    fields: dict[str, Any] = {}
    async with request.form(max_files=17, max_fields=100) as form:
        for key, value in form.multi_items():
            name = key.removesuffix("[]")
            if name.startswith("lora[") or _is_blank(name, value):
                continue
            if name in fields:
                raise ApiError(400, "a field or an image is given twice; send one", name[:100])
            if isinstance(value, str):
                if name in _FILES:
                    raise ApiError(400, f"{name} is text; upload the file itself", name)
                fields[name] = value
            else:
                fields[name] = await value.read()
        if isinstance(fields.get("lora"), str):
            fields["lora"] = _json(fields["lora"].encode(), "lora")
        if loras := _bracketed_loras(form):
            fields["lora"] = loras
    if "image" not in fields:
        # OpenAI's client sends JSON instead of a form if it is given `images` and no file.
        advice = "upload it as multipart/form-data, since URLs and file ids are not fetched"
        raise ApiError(400, f"image is missing; {advice}", "image")
    return fields


def _is_blank(name: str, value: str | UploadFile) -> bool:
    """Whether a browser sent this field although it was left empty. An empty prompt counts."""
    if isinstance(value, str):
        return not value and name not in ("prompt", "negative_prompt")
    return not value.filename and not value.size


def _bracketed_loras(form: FormData) -> list[dict[str, Any]]:
    """Read LoRAs as OpenAI's client writes them: `lora[name]`, or repeated `lora[][name]`."""
    columns = {
        key.rpartition("[")[2].removesuffix("]"): form.getlist(key)
        for key in form
        if key.startswith("lora[")
    }
    if len(set(map(len, columns.values()))) > 1:
        message = "a form does not say which LoRA a scale belongs to; give each of them one"
        raise ApiError(400, message, "lora")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _json(text: bytes, name: str) -> Any:
    try:
        return from_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(400, f"{name} is not JSON in UTF-8: {error}") from error
