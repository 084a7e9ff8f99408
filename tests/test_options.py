from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from hotplate import OptionError, Quantize
from hotplate.options import Options, cache_limit
from hotplate.sizes import Share, format_bytes, parse_size


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("8GiB", 8 << 30),
        ("8gb", 8 * 10**9),
        ("8 GiB\r", 8 << 30),
        ("8\N{NO-BREAK SPACE}GB", 8 * 10**9),
        ("8gib", 8 << 30),
        ("8Gi", 8 << 30),
        ("8G", 8 * 10**9),
        ("7.5 gb", 7_500_000_000),
        (" 512 MiB\n", 512 << 20),
        (".5TiB", 1 << 39),
        ("64kB", 64_000),
        ("100 bytes", 100),
        ("8_000_000_000", 8 * 10**9),
        (1 << 33, 1 << 33),
        (8e9, 8 * 10**9),
        ("50%", Share(0.5)),
        ("12.5 %", Share(0.125)),
        ("100%", Share(1.0)),
    ],
)
def test_memory_is_read_as_people_type_it(typed, meant):
    assert Options().updated(memory=typed).memory == meant


@pytest.mark.parametrize(
    "typed",
    [
        *("", "lots", "GiB", "8 GiBs", "8,5GB", "8GiB 512MiB", "-1GiB", "0GiB", "0%", "101%"),
        *("8", 8, 0.5, 0, -(1 << 30), True, float("nan"), float("inf"), [1 << 30]),
    ],
)
def test_what_is_not_an_amount_is_refused_with_a_remedy(typed):
    with pytest.raises(OptionError, match=r"^memory=.*; give "):
        Options().updated(memory=typed)


@seed(0)
@given(st.integers(1, 1 << 50))
def test_a_printed_size_is_enough_when_typed_back(count):
    assert count <= parse_size(format_bytes(count), "memory") <= count * 1.01


@seed(0)
@given(st.text("0123456789._ %kmgtibKMGTIB-e", max_size=12))
def test_any_text_is_an_amount_or_an_option_error(text):
    try:
        size = parse_size(text, "memory")
    except OptionError as error:
        assert repr(text) in str(error)
    else:
        assert 0 < size.fraction <= 1 if isinstance(size, Share) else size >= 1


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(OptionError, match="unknown option 'memroy'; did you mean 'memory'"):
        Options().updated(memroy="8GiB")


def test_an_unknown_option_gets_the_list():
    with pytest.raises(
        OptionError, match="options are device, memory, quantize, cache_dir, compile"
    ):
        Options().updated(xyz=1)


@pytest.mark.parametrize("value", ["false", "no", 0, None])
def test_compile_takes_only_a_bool(value):
    with pytest.raises(OptionError, match="pass True or False"):
        Options().updated(compile=value)


def test_an_update_keeps_what_it_does_not_name_and_none_restores_the_default():
    options = Options().updated(memory="50%", compile=False).updated(device="cpu")
    assert options == Options(device="cpu", memory=Share(0.5), compile=False)
    assert options.updated(memory=None).memory is None


def test_the_cache_folder_is_the_option_then_the_variable_then_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOTPLATE_CACHE", "~/variable")
    assert Options().updated(cache_dir="~/option").cache_folder() == tmp_path / "option"
    assert Options().cache_folder() == tmp_path / "variable"
    monkeypatch.setenv("HOTPLATE_CACHE", "")
    assert Options().cache_folder().is_relative_to(tmp_path)
    assert Options().cache_folder().name == "hotplate"


def test_a_relative_cache_folder_does_not_follow_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = Options().updated(cache_dir=Path("programs"))
    monkeypatch.chdir(tmp_path.parent)
    assert options.cache_folder() == tmp_path / "programs"


@pytest.mark.parametrize("value", ["", 3, b"folder", __file__])
def test_what_is_not_a_folder_is_refused(value):
    with pytest.raises(OptionError, match=r"^cache_dir=.*give a folder"):
        Options().updated(cache_dir=value)


def test_the_cache_limit_is_a_size(monkeypatch):
    monkeypatch.delenv("HOTPLATE_CACHE_LIMIT", raising=False)
    assert cache_limit() == 10 << 30
    monkeypatch.setenv("HOTPLATE_CACHE_LIMIT", "500 MB")
    assert cache_limit() == 500 * 10**6
    for wrong in ("50%", "big"):
        monkeypatch.setenv("HOTPLATE_CACHE_LIMIT", wrong)
        with pytest.raises(OptionError, match="HOTPLATE_CACHE_LIMIT"):
            cache_limit()


@pytest.mark.parametrize(
    ("typed", "meant"), [("FP8", Quantize("fp8")), (" Int4\r", Quantize("int4")), (" None ", None)]
)
def test_a_format_is_read_as_people_type_it(typed, meant):
    assert Options().updated(quantize=typed).quantize == meant


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Options().updated(memory="8,5 GB"), "has a comma"),
        (lambda: Options().updated(memory="8,000 MB"), "has a comma"),
        (lambda: Options().updated(cache_interval="3"), "is text"),
        (lambda: Options().updated(cache_dir=" "), "is not a path"),
        (lambda: Options().updated(cache_dir="a\0b"), "null byte"),
        (lambda: Options().updated(cache_dir="~no-such-user"), "home directory"),
        (lambda: Quantize("float8"), "use fp8, int8, int4"),
        (lambda: Quantize(quality_level="3"), "is text"),
        (lambda: Quantize(conv_mae_threshold="0,006"), "is text"),
        (lambda: Quantize(prompts=np.array(["a", "b"])), "a list of strings"),
        (lambda: Quantize(prompts=Path("prompts.txt")), "a list of strings"),
    ],
)
def test_a_refusal_names_its_cause(make, cause):
    with pytest.raises(OptionError, match=cause):
        make()


@pytest.mark.parametrize(
    "typed", ["~/my models", "~/my models/", " ~/my models\r\n", "my models", Path("~/my models")]
)
def test_a_folder_is_read_as_people_type_it(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HOTPLATE_CACHE", str(typed))
    option, variable = Options().updated(cache_dir=typed).cache_dir, Options().cache_folder()
    assert option == variable == Quantize(cache_dir=typed).cache_dir == tmp_path / "my models"


def test_blanks_stay_in_a_folder_that_has_them_and_in_a_path_object(tmp_path):
    (tmp_path / "old ").mkdir()
    for typed in (f"{tmp_path}/old ", tmp_path / "new "):
        assert Options().updated(cache_dir=typed).cache_dir == Path(typed)


def test_compile_may_be_max():
    assert Options().updated(compile="max").compile == "max"
    with pytest.raises(OptionError, match='or "max"'):
        Options().updated(compile="max-autotune")
