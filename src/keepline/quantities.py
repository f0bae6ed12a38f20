"""Numbers as people type and read them."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator

_SCALES = {"": 0, "k": 3, "thousand": 3, "m": 6, "million": 6, "b": 9, "bn": 9, "g": 9, "billion": 9}
_SCALES |= {"t": 12, "trillion": 12}
_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*([a-z]*)")
# 1,400,000 has one reading. 1,400 or 1,4B has two.
_GROUPED = re.compile(r"\d{1,3}(?:(?:,\d{3}){2,}|(?:\s\d{3})+)")


def parse_quantity(value: Any) -> float:
    """A positive number from `28B`, `28b`, `2.8e10`, `28_000_000_000`, `1.5T` or `750k`."""
    text = str(value).strip().lower().replace("_", "")
    match = _QUANTITY.fullmatch(re.sub(r"[,\s]", "", text) if _GROUPED.fullmatch(text) else text)
    number = float(Decimal(match[1]).scaleb(_SCALES[match[2]])) if match and match[2] in _SCALES else 0.0
    if not 0 < number < 1e40:
        raise ValueError(f"{value!r} is not a positive quantity; write it like 750k, 1.4B, 15T or 2.8e10")
    return number


def parse_share(value: Any) -> float:
    """A share from `0.7` or `70%`."""
    text = str(value).strip()
    try:
        share = float(Decimal(text[:-1].strip()) / 100) if text.endswith("%") else float(text)
    except ValueError, ArithmeticError:
        share = math.nan
    if not 0 < share <= 1:
        raise ValueError(f"{value!r} is not a share; write it like 70% or 0.7, above 0 and up to 100%")
    return share


Quantity = Annotated[float, BeforeValidator(parse_quantity)]
Share = Annotated[float, BeforeValidator(parse_share)]


def short(number: float) -> str:
    """Three significant digits with a suffix: 1.4B."""
    rounded = float(f"{number:.3g}")
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= rounded < 1e15:
            return f"{rounded / scale:.3g}{suffix}"
    return f"{rounded:.3g}".replace("e+", "e")


def flops(number: float) -> str:
    return f"{number:.2g}".replace("e+", "e")


def percent(share: float) -> str:
    """Never rounds a real remainder to 0% or 100%."""
    if 0 < share < 0.01:
        return f"{100 * share:.2g}%"
    return f"{math.floor(share * 1000) / 10:g}%" if 0.99 < share < 1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
