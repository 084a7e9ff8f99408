"""Loading a pipeline from a bundle, a folder, a Hub id or a single file, and choosing its dtype.

diffusers is imported late, so that a bundle's files are being read in the meantime.
"""

from typing import Any

import torch

from hotplate.bundle import hub, manifest, reader
from hotplate.errors import HotplateError, OptionError
from hotplate.folders import typed_path
from hotplate.garbage import without_collections

_CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt")


def hide_progress_bars() -> None:
    """Hide the libraries' progress bars, except those of downloads."""
    import diffusers
    import huggingface_hub
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()  # transformers switches them off with its own


def default_dtype(device: torch.device) -> torch.dtype:
    """Return 16 bits where they are fast, and bf16 if possible, as large models overflow fp16."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if native else torch.float16
    return {"xpu": torch.bfloat16, "mps": torch.float16}.get(device.type, torch.float32)


def load_for_device(
    model: str,
    device: torch.device,
    *,
    dtype: str | None,
    variant: str | None,
    trust_programs: bool,
) -> Any:
    """Load a pipeline into host memory, in the dtype of this name or else the one for `device`."""
    chosen = getattr(torch, dtype) if dtype else default_dtype(device)
    pipe = load_pipeline(model, dtype=chosen, variant=variant, trust_programs=trust_programs)
    if dtype:
        _require_dtype(pipe, chosen)
    return pipe


def load_pipeline(
    model: str, *, dtype: torch.dtype, variant: str | None = None, trust_programs: bool = False
) -> Any:
    """Load a Hub id, a pipeline's folder or a single checkpoint file into host memory.

    A bundle comes back accelerated, in the dtypes that it was saved with.
    """
    path = typed_path(model, "model", "a Hub id, a folder or a file")
    try:
        is_bundle = manifest.is_in(path)
    except PermissionError as error:
        raise HotplateError(f"model {path} cannot be reached; check permissions") from error
    if is_bundle:
        return _load_bundle(model, variant, trust_programs)
    with without_collections():
        hide_progress_bars()
        from hotplate.loading import pretrained, single_file

    if path.is_dir():
        return pretrained.load_folder(path, dtype, variant)
    if path.is_file():
        if variant is not None:
            raise OptionError(f"{path} is a single file, which has no variants; drop --variant")
        return single_file.load_single_file(path, dtype)
    repo = model.strip()
    if repo.endswith(_CHECKPOINT_SUFFIXES) or not hub.is_id(repo):
        raise HotplateError(f"model {model!r} does not exist; {pretrained.WHAT_A_MODEL_IS}")
    try:
        folder = pretrained.download(repo, variant)
    except HotplateError:
        if hub.has_bundle(repo):
            return _load_bundle(repo, variant, trust_programs)
        raise
    return pretrained.from_pretrained(folder, repo, dtype, variant)


def _require_dtype(pipe: Any, dtype: torch.dtype) -> None:
    """Refuse a bundle of another dtype, since its programs are built for its own."""
    from hotplate.runtime.origins import origin_of

    models = [model for model in pipe.components.values() if isinstance(model, torch.nn.Module)]
    dtypes = {weight.dtype for model in filter(origin_of, models) for weight in model.parameters()}
    if dtypes and dtype not in dtypes:
        raise OptionError(
            f"the bundle was built in {' and '.join(sorted(map(str, dtypes)))}, not in {dtype}; "
            "drop --dtype, or build it again from the checkpoint"
        )


def _load_bundle(model: str, variant: str | None, trust_programs: bool) -> Any:
    if variant is not None:
        raise OptionError(f"{model} is a bundle, which has no variants; drop --variant")
    pipe = reader.load(model, trust_programs=trust_programs)
    if isinstance(pipe, torch.nn.Module):
        raise HotplateError(
            f"{model} holds a lone {type(pipe).__name__} and no pipeline; "
            "load it from Python with hotplate.load"
        )
    return pipe
