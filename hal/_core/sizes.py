"""Amounts of memory as people write them."""

import re
from decimal import Decimal

from hal._core import values
from hal._core.errors import HalError

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(e\d{1,2})?\s*(?:([kmgtp])(i?b?)|b|bytes?)?", re.ASCII)
_LARGEST = 2**60


def parse_bytes(name: str, size: object, least: int = 1) -> int:
    """Bytes from a number or a text. "GB" is 10^9 bytes; "GiB", "Gi" and a bare "g" are 2^30."""
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if isinstance(size, str):
        found = _SIZE.fullmatch(" ".join(size.lower().replace("_", "").split()))
        if not found:
            raise HalError(f"{name} is {values.show(size)}, which is no size. Write it as 40GiB, '40 GB' or 40g.")
        number, exponent, prefix, suffix = found.groups("")
        power = "kmgtp".index(prefix) + 1 if prefix else 0
        size = int(Decimal(number + exponent) * (1000 if suffix == "b" else 1024) ** power)
    return values.integer(f"{name} in bytes", size, least=least, most=_LARGEST)
