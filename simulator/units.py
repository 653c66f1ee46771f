"""Quantities with units, as people write them and read them."""

import re
from collections.abc import Callable, Mapping
from math import isfinite

from simulator.errors import refuse

MAX_TIME_S = 1e9  # the clock counts nanoseconds in 64 bits

_NUMBER = re.compile(
    r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*(.*)", re.ASCII | re.S
)
_PREFIX = re.compile("[kmgt]i?", re.I | re.ASCII)
_DECIMAL = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_PREFIXES = _DECIMAL | {f"{p}i": 1024.0**n for n, p in enumerate("kmgtp", start=1)}
_TIMES = {"": 1.0, "ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3} | {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1.0),
        ("min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for name in names.split()
}


def _split(value: object, example: str) -> tuple[float, str]:
    if type(value) is float and isfinite(value):  # the ops of a large program come by the million
        return value, ""
    if isinstance(value, bool) or not (isinstance(value, str) or hasattr(value, "__float__")):
        raise refuse("", f"expected a quantity, not {shown(value)}", f"write it like {example}")
    match = _NUMBER.fullmatch(str(value).strip())
    if not match or not isfinite(number := float(match[1].replace("_", ""))):
        raise refuse("", f"{shown(value)} is not a finite number", f"write it like {example}")
    return number, match[2]


def _scaled(value: object, units: Mapping[str, float], what: str, example: str) -> float:
    number, unit = _split(value, example)
    if unit.lower() not in units:
        raise refuse("", f"{shown(value)} is not {what}", f"write it like {example}")
    return _finite(number * units[unit.lower()], value, example)


def _finite(quantity: float, value: object, example: str) -> float:
    if not isfinite(quantity):
        raise refuse("", f"{shown(value)} is too large", f"write it like {example}")
    return quantity


def seconds(value: object) -> float:
    """Read a duration. A bare number is in seconds.

    >>> seconds("10min")
    600.0
    """
    return _scaled(value, _TIMES, "a time", "5us, 1.5ms, 60s, 10min, 3h or 54d")


def share(value: object) -> float:
    """Read a fraction, written as 25% or 0.25."""
    return _scaled(value, {"": 1.0, "%": 0.01}, "a share", "25% or 0.25")


def number(value: object) -> float:
    """Read a plain number or a ratio, such as 1.5, 2x or 3:1."""
    return _scaled(value, {"": 1.0, "x": 1.0, "×": 1.0, ":1": 1.0}, "a number", "1.5")


def amount(value: object) -> float:
    """Read a large count, such as 15T tokens or 7B parameters."""
    return _scaled(value, _DECIMAL | {"b": 1e9}, "a count", "7B, 15T or 1e9")


def price(value: object) -> float:
    """Read a sum of money, in whatever currency the user thinks in."""
    return _scaled(value, _DECIMAL, "a price", "30000 or 30k, with no currency or commas")


def flops(value: object) -> float:
    """Read a rate in FLOP/s, such as 989 TFLOP/s."""
    units = {p + u: x for p, x in _DECIMAL.items() for u in ("", "flop/s", "flops", "flop")}
    return _scaled(value, units, "a rate of FLOPs", "989 TFLOP/s")


def watts(value: object) -> float:
    """Read a power, such as 500W. A bare number is in watts."""
    return _scaled(
        value, {"": 1.0, "w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3}, "a power", "500W"
    )


def whole(value: object) -> int:
    """Read a whole number, and refuse one that has a fraction."""
    count = _scaled(value, {"": 1.0}, "a whole number", "2 or 8192, in plain digits")
    if count != round(count):
        raise refuse("", f"{shown(value)} is not a whole number", "round it")
    return round(count)


def size_bytes(value: object) -> float:
    """Read a size in bytes, such as 25MB or 80GiB."""
    return _data(value, "", "a size", _size_example(value))


def message_bytes(value: object) -> float:
    """Read the size of a transfer. As in nccl-tests, a bare K, M or G is a power of 1,024.

    >>> message_bytes("8G") == message_bytes("8GiB")
    True
    """
    count, unit = _split(value, "25MB or 8G")
    return size_bytes(f"{count}{unit[0]}iB" if _is_prefix(unit) else value)


def _is_prefix(unit: str) -> bool:
    return bool(_PREFIX.fullmatch(unit))


def _size_example(value: object) -> str:
    count, unit = _split(value, "25MB or 80GiB")
    if not _is_prefix(unit):
        return "25MB or 80GiB"
    number = f"{count:.15g}{unit[0].upper()}"
    return f"{number}iB (binary) or {number}B (decimal)"


def bytes_per_s(value: object) -> float:
    """Read a bandwidth, given in bits or in bytes, as bytes a second.

    >>> bytes_per_s("400Gb/s") == bytes_per_s("50 GB/s")
    True
    """
    return _data(value, "(?:/s|/sec|ps)", "a bandwidth", "400Gb/s (bits) or 50GB/s (bytes)")


def _data(value: object, per_second: str, what: str, example: str) -> float:
    count, unit = _split(value, example)
    if not unit:
        return count
    match = re.fullmatch(rf"([kmgtp]i?)?\s*(bits?|bytes?|b){per_second}", unit, re.I | re.ASCII)
    if not match:
        raise refuse("", f"{shown(value)} is not {what}", f"write it like {example}")
    prefix, base = match[1] or "", match[2]
    bits = base.lower().startswith("bit") or (base == "b" and bool(per_second))
    # Gb/s and gbps are bits by convention, but gb/s and Gb are written for both.
    unclear = prefix.islower() and not unit.endswith("ps") if per_second else prefix.isupper()
    if base == "b" and unclear:
        raise refuse("", f"{shown(value)} could be bits or bytes", f"write it like {example}")
    return _finite(count * _PREFIXES[prefix.lower()] / (8 if bits else 1), value, example)


def shown(value: object) -> str:
    """Quote a user's value, shortened to fit in a message."""
    nouns: dict[type, str] = {dict: "a table", list: "a list", type(None): "an empty value"}
    text = nouns.get(type(value)) or repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def format_time(time_s: float) -> str:
    """Write a duration in the unit that suits it, from nanoseconds to days."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if time_s >= 2.5 * size:
            return f"{time_s / size:,.1f} {unit}"
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(time_s) >= scale:
            return f"{time_s / scale:.4g} {unit}"
    return f"{time_s * 1e9:.0f} ns" if time_s else "0 s"


def format_bytes(size: float) -> str:
    """Write a size in decimal units, such as 85.1 GB."""
    for unit, scale in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def format_count(count: float) -> str:
    """Write a count with M, B or T for millions, billions or trillions."""
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= scale:
            return f"{count / scale:.4g}{unit}"
    return f"{count:,.0f}"


def written_bytes(size_bytes: float, rounding: Callable[[float], int]) -> str:
    """Write a size as a scenario takes it, rounded to three digits with `floor` or `ceil`."""
    step = 10 ** max(0, len(str(int(size_bytes))) - 3)
    rounded = rounding(size_bytes / step) * step
    return f"{rounded / 1e9:g}GB" if rounded >= 1e9 else f"{rounded / 1e6:g}MB"
