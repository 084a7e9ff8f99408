"""Fetching a bundle from the Hugging Face Hub, and explaining the Hub's errors."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import validate_repo_id

from hotplate.bundle import manifest, signatures
from hotplate.errors import BundleError, summary

_DOWNLOADS = 8


def is_id(name: str) -> bool:
    """Whether `name` has the form of a Hub id. It asks no server."""
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        return False
    return True


def has_bundle(repo: str) -> bool:
    """Whether a repository holds a bundle. False if it cannot be reached."""
    try:
        return manifest.is_in(_fetch(repo, manifest.NAME).parent)
    except BundleError:
        return False


def download(repo: str, trust_programs: bool) -> Path:
    """Download a bundle, without untrusted programs, and return its folder in the Hub's cache."""
    folder = _fetch(repo, manifest.NAME).parent
    content = manifest.read(folder)
    with_programs = trust_programs or signatures.signed_by_user(content)
    wanted = [name for name in content["files"] if with_programs or not manifest.is_program(name)]
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        # The folder is named for its commit, so a push in the meantime cannot mix two bundles.
        list(pool.map(lambda name: _fetch(repo, name, folder.name), wanted))
    return folder


def _fetch(repo: str, name: str, revision: str | None = None) -> Path:
    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # the client's, the network's or the disk's
        lacking = "the repository has no such file; upload all that hotplate.save wrote"
        cause = fault(repo, error, lacking) or f"{summary(error)}; try again, or give a folder"
        raise BundleError(f"cannot load {name} of {repo!r}: {cause}") from error


def fault(repo: str, error: BaseException, lacking: str) -> str | None:
    """Return the cause and the remedy of a Hub error, or None if `error` came from elsewhere.

    diffusers wraps the Hub's answer in errors of its own. `lacking` is what to say if the
    repository exists and the file does not.
    """
    causes = list(_chain(error))

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if caused_by(hub_errors.GatedRepoError):
        return f"it is gated; accept its terms at https://huggingface.co/{repo} and `hf auth login`"
    if caused_by(hub_errors.RepositoryNotFoundError):
        return (
            "there is no such folder here and no such model on the Hub; "
            "check the name, and run `hf auth login` if it is private"
        )
    if caused_by(hub_errors.RemoteEntryNotFoundError):
        return lacking
    if caused_by(hub_errors.OfflineModeIsEnabled):
        return "it is not downloaded and HF_HUB_OFFLINE is set; unset that, or give a folder"
    for cause in causes:
        if isinstance(cause, hub_errors.HfHubHTTPError):
            status = cause.response.status_code
            return f"the Hub answered with status {status}; check the name, or try again later"
    if caused_by(hub_errors.LocalEntryNotFoundError):
        return (
            "it is not downloaded and the Hub cannot be reached; "
            "check the network and HF_HUB_OFFLINE, or give a folder"
        )
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, and all that it was raised from or during."""
    if error is not None:
        yield error
        yield from _chain(error.__cause__)
        if error.__context__ is not error.__cause__:
            yield from _chain(error.__context__)
