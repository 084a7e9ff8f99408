"""Signing a bundle's programs with the user's own key. A checksum does not say who made a file."""

import contextlib
import hashlib
import hmac
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from hotplate.bundle.manifest import Manifest
from hotplate.errors import BundleError

_KEY_BYTES = 32


def key_file() -> Path:
    return platformdirs.user_config_path("hotplate") / "signing.key"


def fingerprint(programs: Iterable[tuple[str, bytes]]) -> str:
    """Return the SHA-256 of these files' names and contents. XXH3 checksums can be forged."""
    lines = sorted(f"{hashlib.sha256(data).hexdigest()} {name}\0" for name, data in programs)
    return hashlib.sha256("".join(lines).encode(errors="surrogatepass")).hexdigest()


def sign(programs: Iterable[tuple[str, bytes]]) -> dict[str, str]:
    """Return the manifest's `signature`. The first call on a machine makes the key."""
    signed = fingerprint(programs)
    return {"sha256": signed, "hmac": _hmac(_key(create=True), signed)}


def signed_by_user(content: Manifest) -> str | None:
    """Return the fingerprint that a manifest has signed, if this user's key made the signature."""
    match content.get("signature"):
        case {"sha256": str(signed), "hmac": str(seal)} if (signed + seal).isascii():
            with contextlib.suppress(BundleError):
                return signed if hmac.compare_digest(seal, _hmac(_key(), signed)) else None
    return None


def _hmac(key: bytes, signed: str) -> str:
    return hmac.new(key, signed.encode(), "sha256").hexdigest()


def _key(create: bool = False) -> bytes:
    """Return the user's key. Raise if it is missing, damaged or open to other users."""
    try:
        path = key_file()
        if create and not os.path.lexists(path):
            _create(path)
        status = path.stat()
        # Whoever can read or replace the key can sign as this user. Windows has no such modes.
        is_shared = os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o77)
        key = path.read_bytes() if stat.S_ISREG(status.st_mode) else b""
    except (OSError, RuntimeError) as error:  # the second without a home folder
        raise BundleError(
            f"no signing key can be kept ({error}); set XDG_CONFIG_HOME to a writable folder"
        ) from error
    if is_shared or len(key) != _KEY_BYTES:
        fault = "is open to other users" if is_shared else "is damaged"
        raise BundleError(f"the signing key {path} {fault}; delete it, and save again")
    return key


def _create(path: Path) -> None:
    """Create the key atomically, with mode 0600. If two processes race, the first one's stays."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
        draft.write(secrets.token_bytes(_KEY_BYTES))
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
