"""Pipelines in diffusers' own layout, from a folder or from the Hub."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines import pipeline_loading_utils

from hotplate import hf_private
from hotplate.bundle import hub
from hotplate.errors import HotplateError, OptionError, summary
from hotplate.loading import checks

WHAT_A_MODEL_IS = "give a Hub id, a pipeline's folder, a bundle, or a .safetensors or .ckpt file"
_VARIANT_FILE = re.compile(r"[^.]+\.([^.]+?)(-\d+-of-\d+)?\.(safetensors|bin)")


def download(repo: str, variant: str | None) -> Path:
    """Return a Hub pipeline's folder in the Hub's cache."""
    try:
        return Path(diffusers.DiffusionPipeline.download(repo, variant=variant))
    except Exception as error:
        if variant is not None and isinstance(error, ValueError) and "variant" in str(error):
            usual = variant.strip().lower()
            remedy = "drop --variant" if usual == variant else f"try --variant {usual}"
            raise OptionError(f"{repo} has no variant {variant!r}; {remedy}") from error
        raise HotplateError(f"cannot load {repo!r}: {hub_fault(repo, error)}") from error


def load_folder(folder: Path, dtype: torch.dtype, variant: str | None) -> Any:
    """Load a local folder, after checking that it is a pipeline and has this variant."""
    if not (folder / "model_index.json").is_file():
        raise HotplateError(
            f"{folder} is not a diffusers pipeline, as it has no model_index.json; "
            f"{WHAT_A_MODEL_IS}"
        )
    weights = [*folder.glob("*/*.safetensors"), *folder.glob("*/*.bin")]
    present = {match[1] if (match := _VARIANT_FILE.fullmatch(f.name)) else None for f in weights}
    if present and variant not in present:
        lacks = "only variants of its weights" if variant is None else f"no variant {variant!r}"
        remedies = sorted(f"pass --variant {v}" if v else "drop --variant" for v in present)
        raise OptionError(f"{folder} has {lacks}; {', or '.join(remedies)}")
    return from_pretrained(folder, str(folder), dtype, variant)


def from_pretrained(folder: Path, name: str, dtype: torch.dtype, variant: str | None) -> Any:
    """Load the models one by one, since only then do the libraries say what each file lacks."""
    try:
        index = diffusers.DiffusionPipeline.load_config(folder)
        variants = hf_private.model_variants(folder, variant, index)
        models = {}
        for part, kind in model_classes(index).items():
            place = folder / part if (folder / part).is_dir() else folder
            label = f"the {part} of {name}"
            models[part] = _load_model(kind, place, label, dtype, variants.get(part))
        pipe = diffusers.DiffusionPipeline.from_pretrained(
            folder, dtype=dtype, variant=variant, **models
        )
    except HotplateError:
        raise
    except Exception as error:  # every file format and component has errors of its own
        if isinstance(cause := error.__context__, json.JSONDecodeError):
            raise HotplateError(
                f"cannot load {name}: {summary(error)} ({cause}); save it as JSON in plain UTF-8"
            ) from error
        raise HotplateError(
            f"cannot load {name}: {cause_of(error)}; check that its files are complete, that "
            f"diffusers {diffusers.__version__} supports it, and whether it needs a --variant"
        ) from error
    return checks.checked(pipe, name)


def model_classes(index: dict[str, Any]) -> dict[str, Any]:
    """Return the class of each model that a pipeline's model_index.json lists, by component."""
    # diffusers itself refuses a class that it does not have.
    pipeline = getattr(diffusers, str(index.get(hf_private.CLASS_NAME)), object)
    classes = {}
    for name in sorted(index.keys() & inspect.signature(pipeline.__init__).parameters):
        library, class_name = index[name] if isinstance(index[name], list) else ("", "")
        if library in ("diffusers", "transformers") or hasattr(diffusers.pipelines, library or ""):
            classes[name] = pipeline_loading_utils.simple_get_class_obj(library, class_name)
    bases = (diffusers.ModelMixin, transformers.PreTrainedModel)
    # MultiControlNetModel and its like are lists of models, each in a folder of its own.
    return {
        name: kind
        for name, kind in classes.items()
        if issubclass(kind, bases) and not kind.__name__.startswith("Multi")
    }


def cause_of(error: BaseException) -> str:
    """Return a loader's error, without diffusers' advice on how to accept random weights."""
    return summary(error).partition(". If you want")[0]


def _load_model(
    kind: Any, folder: Path, label: str, dtype: torch.dtype, variant: str | None
) -> torch.nn.Module:
    options: dict[str, Any] = {"dtype": dtype, "variant": variant, "output_loading_info": True}
    if issubclass(kind, transformers.PreTrainedModel):  # whose own error names no weight
        options["ignore_mismatched_sizes"] = True
    model, info = kind.from_pretrained(str(folder), **options)
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    checks.check_keys(
        model,
        label,
        missing=info["missing_keys"],
        mismatched=[key for key, *_ in info["mismatched_keys"]],
        unused=() if is_quantized else info["unexpected_keys"],  # a quantizer reads its own keys
    )
    return model


def hub_fault(repo: str, error: BaseException) -> str:
    """Return why the Hub did not deliver a pipeline, and a remedy."""
    lacking = f"it is not a diffusers pipeline, as it has no model_index.json; {WHAT_A_MODEL_IS}"
    return hub.fault(repo, error, lacking) or f"{summary(error)}; {WHAT_A_MODEL_IS}"
