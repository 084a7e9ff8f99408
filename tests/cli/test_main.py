import logging
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from hotplate import HotplateError, HotplateWarning
from hotplate.cli import doctor


@pytest.mark.parametrize(
    "command", [[], ["generate"], ["build"], ["calibrate"], ["serve"], ["doctor"], ["bench"]]
)
def test_help_imports_no_heavy_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "hotplate", *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: hotplate")
    assert "hotplate.cli" in imported
    assert not imported & {"torch", "diffusers", "transformers", "numpy", "fastapi", "pydantic"}


def test_the_installed_script_returns_the_status():
    script = Path(sys.executable).with_name("hotplate")
    done = subprocess.run([script, "generate"], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == (
        "hotplate: the following arguments are required: --model; see `hotplate generate --help`\n"
    )


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ([], ["COMMAND", "`hotplate --help`"]),
        (["paint"], ["paint", "generate"]),
        (["doctor", "--fast"], ["--fast", "`hotplate doctor --help`"]),
        (["doctor", "--dev", "cpu"], ["unknown arguments: --dev"]),
    ],
)
def test_bad_usage_is_one_message(arguments, parts, hotplate_command):
    assert hotplate_command(*arguments).failed_with(*parts)


def test_ctrl_c_is_one_message(hotplate_command, monkeypatch):
    def interrupted(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(doctor, "run", interrupted)
    outcome = hotplate_command("doctor")
    assert outcome.failed_with("interrupted")
    assert outcome.status == 130


def test_only_our_warnings_are_printed(hotplate_command, monkeypatch, caplog):
    def noisy(args):
        warnings.simplefilter("always")
        warnings.warn("from a library", FutureWarning, stacklevel=1)
        logging.getLogger("library").warning("during")
        warnings.warn("a block runs\n  eagerly", HotplateWarning, stacklevel=1)
        return 0

    monkeypatch.setattr(doctor, "run", noisy)
    assert hotplate_command("doctor").err == "hotplate: warning: a block runs eagerly\n"
    logging.getLogger("library").warning("afterwards")
    assert caplog.messages == ["afterwards"]


def test_verbose_shows_libraries_and_the_traceback(hotplate_command, monkeypatch, caplog):
    def failing(args):
        logging.getLogger("library").warning("during")
        raise HotplateError("cause; remedy") from OSError("the root of it")

    monkeypatch.setattr(doctor, "run", failing)
    outcome = hotplate_command("doctor", "--verbose")
    assert outcome.status == 1
    assert "OSError: the root of it" in outcome.err
    assert outcome.err.endswith("hotplate: cause; remedy\n")
    assert caplog.messages == ["during"]
