"""A bundle's native code runs only if this user has signed it, or allows it."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hotplate
from hotplate.bundle import bundled_cache, files, manifest, signatures
from hotplate.runtime import origins


@pytest.fixture
def another_user(monkeypatch, tmp_path):
    """From here on, the config folder is a new one. Returns the path of its key."""

    def become():
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
        return signatures.key_file()

    return become


def is_trusted(folder, **options):
    pipe = hotplate.load(folder, **options)
    store = origins.origin_of(pipe.unet).bundled_cache
    has_shelf = bool(store and store.every_entry())
    assert any("trust_programs" in note for note in hotplate.report(pipe).notes) != has_shelf
    return has_shelf


def test_a_strangers_folder_is_built_again_unless_it_is_allowed(bundle, small, another_user):
    folder, image = bundle
    assert is_trusted(folder)
    key = another_user()
    assert is_trusted(folder, trust_programs=True) and is_trusted(folder, cache_dir=folder)
    with pytest.warns(hotplate.HotplateWarning, match="trust_programs=True"):
        pipe = hotplate.load(folder)
    assert torch.equal(small.draw(pipe), image)
    assert hotplate.report(pipe).programs_loaded == 0 < hotplate.report(pipe).programs_built
    assert not key.exists()
    signatures.sign([])
    assert not is_trusted(folder)
    assert is_trusted(hotplate.save(pipe, folder))


@pytest.mark.parametrize("change", ["altered", "added", None, 1, {"sha256": "é", "hmac": ""}])
def test_good_checksums_are_no_signature(change, bundle, reseal):
    folder, _ = bundle
    program = folder / max(filter(manifest.is_program, manifest.read(folder)["files"]))
    if change in ("altered", "added"):
        program.with_name(program.name if change == "altered" else "more").write_text("{}")
        update = {"files": files.listing(folder)}
        del update["files"][manifest.NAME]
    else:
        update = {"signature": change}
    reseal(folder, manifest.NAME, lambda content: content.update(update))
    assert not is_trusted(folder)


def test_programs_that_cannot_be_copied_are_those_that_were_checked(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(bundled_cache, "_private_copy", lambda *_: None)
    first = min(bundle[0].glob("programs/*/*/*"))
    store = origins.origin_of(hotplate.load(bundle[0]).unet).bundled_cache
    entries = store.every_entry()
    assert entries and all(map(store.verify, entries))
    (entry,) = (each for each in entries if each.folder == first)
    staged = shutil.move(first, tmp_path / "staged")
    writer = bundled_cache.DiskCache(bundle[0])
    later = writer.publish(staged, *first.parts[-3:-1], entry.guards, entry.interface, entry.kind)
    assert writer.verify(later) and not store.verify(later)


def test_the_key_is_private_and_made_once(another_user):
    key = another_user()
    with ThreadPoolExecutor(8) as pool:
        assert len({each["hmac"] for each in pool.map(signatures.sign, [[]] * 8)}) == 1
    assert list(key.parent.iterdir()) == [key] and stat.S_IMODE(key.stat().st_mode) == 0o600
    content = {"signature": signatures.sign([])}
    assert signatures.signed_by_user(content)
    key.chmod(0o644)
    assert not signatures.signed_by_user(content)


@pytest.mark.parametrize("fault", ["no signing key can be kept", "is damaged"])
def test_saving_needs_no_key(fault, bundle, another_user, tmp_path):
    pipe, key = hotplate.load(bundle[0]), another_user()
    if fault == "is damaged":
        signatures.sign([])
        key.write_bytes(b"")
    else:
        (tmp_path / "config").touch()
    with pytest.warns(hotplate.HotplateWarning, match=f"trust_programs=True.*{fault}"):
        folder = hotplate.save(pipe, tmp_path / "unsigned")
    assert not is_trusted(folder) and is_trusted(folder, trust_programs=True)
