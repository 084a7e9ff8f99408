"""The flags of `hotplate bench`. tests/bench/ runs its suites."""

import pytest

MOVED = "run `python -m benchmarks` with the same flags"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rounds 0", "not a whole number"),
        ("--memory 8GiB", "add --suites stream"),
        ("--suites stream --memory lots", "not an amount of memory"),
        ("--contenders cache-dit", "leaves speed with none"),
        ("--prompt fox", "takes no --prompt"),
        ("--scheduler ddim", "takes no --scheduler"),
        ("--device abacus", "not a device"),
        ("--json missing/bench.json", "cannot write"),
        ("--quality-level 0", "add --suites quantize"),
        ("--suites quantize --quantize FP8", "has no fp8"),
        ("--suites quantize --quality-level 9", "--quality-level 9 is out of range"),
        ("--suites quantize --weights int8", "drop --weights"),
        ("--model facebook/dinov2-small --height 64", "takes no --height"),
        ("--model flux --suites serve", "needs a whole pipeline or sdxl"),
        ("--suites serve --batch 2", "takes no --batch"),
        ("--requests 2", "add --suites serve"),
        ("--compare quantize=int8", "needs a whole pipeline"),
        ("--compare quantize=int8 --suites speed", "add --suites image"),
        ("--compare int8", "give NAME=VALUE"),
        ("--compare quantise=int8", "did you mean 'quantize'"),
        ("--compare cache_interval=0", "out of range"),
        ("--compare device=cpu", "use --device"),
        ("--suites speed soak", MOVED),
        ("--suites scale", MOVED),
        ("--suites interfaces", MOVED),
        ("--contenders hotplate-random", MOVED),
        ("--suites quantize --rank-correlation", MOVED),
        ("--suites quantize --draws 2", MOVED),
        ("--suites swap --swaps=3", MOVED),
    ],
)
def test_bad_input_gives_one_message(flags, message, hotplate_command):
    outcome = hotplate_command("bench", "--model", "sdxl", "--device", "cpu", *flags.split())
    assert outcome.failed_with(message)
    assert outcome.status == 2
