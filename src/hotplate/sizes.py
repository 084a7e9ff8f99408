"""Amounts of memory, as people type and read them."""

import math
import re
from dataclasses import dataclass

from hotplate.errors import OptionError

_AMOUNT = re.compile(r"(\d+(?:_\d+)*\.?\d*|\.\d+)\s*(%|b|bytes?|([kmgt])(i?)b?)?", re.IGNORECASE)
_EXAMPLES = 'give bytes, a size such as "8GiB" or "7.5 gb", or a share such as "50%"'
# Nothing runs in less, so a smaller bare number is a forgotten unit.
_SMALLEST_BARE_NUMBER = 1024


@dataclass(frozen=True)
class Share:
    """A part of the device's total memory."""

    fraction: float


def parse_size(value: object, name: str) -> int | Share:
    """Read bytes, a size or a share. GB is 10^9 bytes and GiB is 2^30."""
    if isinstance(value, Share):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    match = _AMOUNT.fullmatch(str(value).strip())
    if match is None:
        if isinstance(value, str) and "," in value:
            raise OptionError(
                f"{name}={value!r} has a comma, which could mark decimals or thousands; "
                'give "8.5 GB" or "8500 MB"'
            )
        raise OptionError(f"{name}={value!r} is not an amount of memory; {_EXAMPLES}")
    number, unit, prefix, binary = float(match[1]), match[2], match[3], match[4]
    if unit == "%":
        if not 0 < number <= 100:
            raise OptionError(f"{name}={value!r} is out of range; give a share above 0 to 100%")
        return Share(number / 100)
    if unit is None and number < _SMALLEST_BARE_NUMBER:
        raise OptionError(f"{name}={value!r} has no unit and is too small as bytes; {_EXAMPLES}")
    if prefix:
        number *= (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    if not 1 <= number < math.inf:
        raise OptionError(f"{name}={value!r} is out of range; {_EXAMPLES}")
    return int(number)


def format_bytes(count: int) -> str:
    """Format a size, rounded up, so that one that a message recommends is enough typed back."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{math.ceil(100 * count / (1 << power)) / 100:g}{unit}"
    return f"{count}B"
