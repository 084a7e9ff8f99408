"""How much of a prompt a pipeline reads. It drops the rest, and at most logs that."""

from collections.abc import Iterator, Mapping
from typing import Any

from hotplate.hf.calling.pipelines import defaults_of

_QUOTED_CHARACTERS = 40


def dropped_text(pipe: Any, arguments: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each prompt in `arguments` that has text which no encoder reads.

    A tokenizer is not safe for threads, so call this on the one that runs the pipeline.
    """
    notes = []
    for name in ("prompt", "negative_prompt"):
        text = arguments.get(name) or ""
        cuts = [_cut(pipe, text, *reader) for reader in _readers(pipe)] if text else []
        if cuts and all(rest for rest, _ in cuts):
            rest, limit = min(cuts, key=lambda cut: len(cut[0]))
            quote = rest[:_QUOTED_CHARACTERS] + "..." * (len(rest) > _QUOTED_CHARACTERS)
            notes.append(
                f"the {name.replace('_', ' ')} is longer than the {limit} tokens that the model "
                f"reads, so its end is ignored: {quote!r}"
            )
    return notes


def _readers(pipe: Any) -> Iterator[tuple[Any, int]]:
    """Yield each text encoder's tokenizer and limit. Beside a larger one, CLIP's is left out."""
    from transformers import CLIPTokenizer, PreTrainedTokenizerBase

    found = []
    for suffix in ("", "_2", "_3", "_4"):
        tokenizer = getattr(pipe, f"tokenizer{suffix}", None)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        has_encoder = getattr(pipe, f"text_encoder{suffix}", None) is not None
        if has_encoder and isinstance(tokenizer, PreTrainedTokenizerBase):
            found.append(tokenizer)
    larger = [each for each in found if not isinstance(each, CLIPTokenizer)]
    limit = defaults_of(pipe).get("max_sequence_length") or getattr(pipe, "tokenizer_max_length", 0)
    for tokenizer in larger or found:
        yield tokenizer, (larger and limit) or tokenizer.model_max_length


def _cut(pipe: Any, text: str, tokenizer: Any, limit: int) -> tuple[str, int]:
    """Return what lies past the limit, and the limit."""
    # FLUX.2 and Lumina put these before the prompt, within the same limit.
    preamble = getattr(pipe, "system_message", None) or getattr(pipe, "system_prompt", None) or ""
    ids = tokenizer.encode(f"{preamble} {text}".lstrip(), add_special_tokens=False, verbose=False)
    room = min(len(ids), limit - tokenizer.num_special_tokens_to_add())
    # A copy of CLIP's tokenizer leaves in its marks for the ends of words.
    return tokenizer.decode(ids[room:]).replace("</w>", " ").strip(), limit
