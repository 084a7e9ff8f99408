"""Folders of LoRAs as people keep them."""

import contextlib
import os

from hotplate.serve.loras import LoraFolder


def test_a_replacement_of_the_same_size_and_date_is_another_lora(tmp_path):
    old, new = tmp_path / "ink.safetensors", tmp_path / "download"
    for file, text in ((old, "old"), (new, "new")):
        file.write_text(text)
        os.utime(file, (0, 0))
    folder = LoraFolder(tmp_path)
    before = folder.find("ink")
    assert folder.find("ink") == before
    new.replace(old)
    assert folder.find("ink") != before


def test_links_are_followed_and_what_cannot_be_served_is_left_out(tmp_path):
    loras = tmp_path / "loras"
    for name in ("loras/ink", "loras/._ink", "loras/.trash/old", "elsewhere/oil"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.safetensors").touch()
    (loras / "shared").symlink_to(tmp_path / "elsewhere")
    (loras / "shared/back").symlink_to(loras)
    (loras / "gone.safetensors").symlink_to(tmp_path / "gone")
    (loras / "loop").symlink_to(loras / "loop")
    (loras / "folder.safetensors").mkdir()
    with contextlib.suppress(OSError):  # some file systems take only UTF-8
        (loras / os.fsdecode(b"caf\xe9.safetensors")).touch()
    assert LoraFolder(loras).names() == ["ink", "shared/oil"]
