"""A new option is one entry in options.py, and reaches Python, the flags and the server."""

import json
import os
import shutil
import subprocess
import sys

import hotplate
from hotplate import cli
from hotplate.cli import flags
from hotplate.quantize_options import FORMATS

ENTRIES = """\
    tiles: int = option(1, whole_number(1), "cut 100% into N tiles", from_text=read_number)
    dither: bool = option(False, require_bool, "add noise", from_text=read_switch, is_local=True)

"""
SCRIPT = """
import json, sys
from hotplate import cli, options
from hotplate.cli import flags
from hotplate.serve.settings import make_config

def typed(*arguments):
    return flags.typed_options(cli._parser().parse_args([*arguments, "--model=x"]))

try:
    typed("generate", "--tiles=0")
except options.OptionError as error:
    refusal = str(error)
python = options.Options().updated(tiles=3, dither=True)
commands = (["generate"], ["build", "--output=a"], ["serve"])
json.dump({
    "python": {"tiles": python.tiles, "dither": python.dither},
    **{command[0]: typed(*command, "--tiles", "3", "--dither") for command in commands},
    "toml": make_config("serve.toml", {}).options,
    "ray": make_config(None, {"models": {"a": "x"}, "tiles": "3", "dither": "True"}).options,
    "untyped": typed("generate"),
    "saved": [name for name in ("tiles", "dither") if name in options.SAVED_OPTIONS],
    "refusal": refusal,
}, sys.stdout)
"""


def test_a_new_option_is_one_entry(tmp_path):
    file = shutil.copytree(hotplate.__path__[0], tmp_path / "hotplate") / "options.py"
    file.write_text(file.read_text().replace("    def updated(", f"{ENTRIES}    def updated("))
    (tmp_path / "serve.toml").write_text('tiles = 3\ndither = true\nmodels.a = "x"')

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    ways = ("python", "generate", "build", "serve", "toml", "ray")
    assert json.loads(run("-c", SCRIPT)) == {
        **{way: {"tiles": 3, "dither": True} for way in ways},
        "untyped": {},
        "saved": ["tiles"],
        "refusal": "--tiles=0 is out of range; give a whole number from 1 up",
    }
    assert "cut 100% into N tiles" in run("-m", "hotplate", "generate", "--help")


def test_a_new_weight_format_reaches_the_flag(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", "toy:Toy")
    args = cli._parser().parse_args(["generate", "--model=x", "--quantize=Toy"])
    assert flags.typed_options(args) == {"quantize": hotplate.Quantize("toy")}
