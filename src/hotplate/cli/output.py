"""The files that commands write: checked before the slow work, and replaced in one step."""

import argparse
import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hotplate import folders
from hotplate.errors import HotplateError, OptionError
from hotplate.plot import plot
from hotplate.reports import Calibration

if TYPE_CHECKING:
    from numpy.typing import NDArray

_STILLS = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_STILLS_OR_ANIMATIONS = (".webp", ".gif")
_VIDEO_CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9"}
_IMAGE_SUFFIXES = (*_STILLS, *_STILLS_OR_ANIMATIONS)
_VIDEO_SUFFIXES = (*_VIDEO_CODECS, *_STILLS_OR_ANIMATIONS)
_JSON, _PLOT = "--calibration-json", "--calibration-plot"


def writable_path(given: str, flag: str, example: str) -> Path:
    """Raise unless `given` names a file in a folder that can be written."""
    path = folders.typed_path(given, flag, f"a file, such as {example}")
    with _writing(path, flag):
        if path.is_dir():
            raise OptionError(f"{flag} {path} is a folder; name a file, such as {path / example}")
        if path.exists() and not path.is_file():  # a new file would take the place of /dev/null
            raise OptionError(f"{flag} {path} is a device or a pipe; name a file")
        with folders.draft_of(path):
            return path


def checked_path(given: str) -> Path:
    """Raise unless `given` can be written, and names a known format of image or video."""
    path = writable_path(given, "--output", "a.png")
    if path.suffix.lower() not in (*_IMAGE_SUFFIXES, *_VIDEO_SUFFIXES):
        raise OptionError(
            f"--output {path} has no known format; end it in {', '.join(_IMAGE_SUFFIXES)} "
            f"for an image, or {', '.join(_VIDEO_SUFFIXES)} for a video"
        )
    return path


def require_format(path: Path, *, video: bool) -> None:
    kind, suffixes = ("a video", _VIDEO_SUFFIXES) if video else ("an image", _IMAGE_SUFFIXES)
    if path.suffix.lower() not in suffixes:
        raise OptionError(
            f"this model makes {kind}, which {path.name} cannot hold; "
            f"end --output in {', '.join(suffixes)}"
        )


def write(frames: "NDArray[Any]", path: Path, fps: float) -> None:
    """Write 8-bit frames of shape (frames, height, width, channels). An image is one frame."""
    import imageio.v2 as imageio
    from PIL import Image

    suffix = path.suffix.lower()
    with _writing(path, "--output"), folders.replacing_file(path) as draft:
        if suffix in _VIDEO_CODECS:
            # The default, 16, would stretch other sizes. The codecs only need them to be even.
            imageio.mimwrite(
                draft, list(frames), fps=fps, codec=_VIDEO_CODECS[suffix], macro_block_size=2
            )
        else:
            grey = frames.shape[-1] == 1
            first, *rest = (Image.fromarray(frame[..., 0] if grey else frame) for frame in frames)
            animation = {"save_all": True, "append_images": rest, "duration": 1000 / fps, "loop": 0}
            # Pillow's default quality for JPEG and WebP leaves artefacts that can be seen.
            quality = {"quality": 95} if suffix in (".jpg", ".jpeg", ".webp") else {}
            first.save(draft, **quality, **(animation if rest else {}))  # type: ignore[arg-type]


@dataclass(frozen=True)
class CalibrationOutput:
    """The JSON file and the plot of a calibration, if flags ask for them."""

    paths: dict[str, Path]  # by flag

    @classmethod
    def checked(cls, args: argparse.Namespace, *others: Path) -> Self:
        """Check the flags' paths. `others` are the files that the command writes besides."""
        paths: dict[str, Path] = {}
        for flag, given, example in (
            (_JSON, args.calibration_json, "a.json"),
            (_PLOT, args.calibration_plot, "a.html"),
        ):
            if given is not None:
                path = writable_path(given, flag, example)
                if path.resolve() in {taken.resolve() for taken in (*others, *paths.values())}:
                    raise OptionError(f"{path} would be written twice; choose another {flag}")
                paths[flag] = path
        return cls(paths)

    def write(self, calibrations: Mapping[str, Calibration]) -> None:
        for flag, path in self.paths.items():
            render = plot if flag == _PLOT else _as_json
            with _writing(path, flag):
                folders.write_text(path, render(calibrations))
            print(f"wrote {path}")


def _as_json(calibrations: Mapping[str, Calibration]) -> str:
    content = {
        name: {"summary": str(each), "saved_bytes": each.saved_bytes, **dataclasses.asdict(each)}
        for name, each in calibrations.items()
    }
    # A threshold or an error can be infinite, which only Python's dialect of JSON can say.
    strict = json.loads(json.dumps(content), parse_constant=lambda name: None)
    return json.dumps(strict, indent=2) + "\n"


@contextlib.contextmanager
def _writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise OptionError(
            f"cannot write {path}, as the folder {path.parent} does not exist; create it first"
        ) from error
    except OSError as error:
        raise HotplateError(
            f"cannot write {path} ({error.strerror or error}); choose another {flag}"
        ) from error
