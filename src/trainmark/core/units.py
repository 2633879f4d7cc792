"""Parse the counts, sizes and times that users type, and format them for display."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real

_QUANTITY = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(\D*)", re.ASCII | re.I)

_SECONDS = {
    name: Decimal(factor)
    for factor, names in {
        "1e-6": ("us", "µs", "μs"),
        "1e-3": ("ms",),
        "1": ("", "s", "sec", "secs", "second", "seconds"),
        "60": ("m", "min", "mins", "minute", "minutes"),
        "3600": ("h", "hour", "hours"),
        "86400": ("d", "day", "days"),
    }.items()
    for name in names
}
_BYTES = {"": Decimal(1), "b": Decimal(1)} | {
    prefix + suffix: Decimal(base) ** power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_FLOPS = {
    prefix + suffix: Decimal(1000) ** power
    for power, prefix in enumerate(("", *"kmgtp"))
    for suffix in ("", "flops", "flop/s", "flops/s")
}
_TOKENS = {
    name + noun: Decimal(1000) ** power
    for power, names in enumerate(("", "k thousand", "m million", "b g billion", "t trillion"))
    for name in names.split() or [""]
    for noun in ("", "tokens", " tokens")
}
_BANDWIDTH_UNIT = re.compile(r"([kmgtp]i?)?(b|bits?|bytes?)?(/s|/sec|ps)?", re.ASCII | re.IGNORECASE)
WIDTHS = {"fp32": 4, "fp16": 2, "bf16": 2, "fp64": 8, "int8": 1, "uint8": 1, "int32": 4, "int64": 8}
"""The size in bytes of one element of each data type."""
TORCH_NAMES = {name: name.replace("fp", "float").replace("bf", "bfloat") for name in WIDTHS}
RATE_UNITS = [(1000.0**power, f"{prefix}B/s") for power, prefix in enumerate(("", "k", "M", "G", "T"))]
"""Every bandwidth is shown in decimal units, as networks and drives are rated. Sizes are binary."""
FLOP_UNITS = [(1000.0**power, f"{prefix}FLOP/s") for power, prefix in enumerate(("", *"kMGT"))]
"""They end at TFLOP/s, in which even the fastest accelerators are rated."""
_A_BANDWIDTH = "a bandwidth such as 400Gb/s or 50GB/s"
_A_SIZE = "a size such as 4096, 4MB or 4MiB"
_MAX_NAMED = 16


def _quantity(value: object, units: Mapping[str, Decimal], expected: str) -> Decimal:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = Decimal(str(value))
        if number.is_finite():
            return number
    elif isinstance(value, str):
        match = _QUANTITY.fullmatch(value.strip().lower())
        if match and match[2] in units:
            return Decimal(match[1]) * units[match[2]]
    raise ValueError(f"must be {expected}")


def parse_count(value: object) -> int:
    """Parse a whole number, which may be written as `1e2` or `100.0`."""
    number = _quantity(value, {"": Decimal(1)}, "a whole number")
    if number != number.to_integral_value():
        raise ValueError("must be a whole number")
    return int(number)


def parse_bytes(value: object) -> int:
    """Parse a size. `4MB` is decimal; `4MiB` and `4M` are binary."""
    return round(_quantity(value, _BYTES, _A_SIZE))


def parse_mean_bytes(value: object) -> float:
    """Parse a size that may be fractional, such as a mean."""
    return float(_quantity(value, _BYTES, _A_SIZE))


def parse_bandwidth(value: object) -> float:
    """Parse a bandwidth into bytes a second. `400Gb/s` and `400Gbit` are bits, and `50GB` is bytes.

    A bare number means bytes a second. A spelling that people use for both bits and bytes is refused.
    """
    typed = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) else None
    if not typed or not typed[2]:
        return float(_quantity(value, {"": Decimal(1)}, _A_BANDWIDTH))
    unit = _BANDWIDTH_UNIT.fullmatch(typed[2])
    if not unit:
        raise ValueError(f"must be {_A_BANDWIDTH}")
    prefix, word, per_second = unit.groups("")
    # In `gb/s` and `GBPS`, the case of the letter b says nothing.
    is_bits = word.lower().startswith("bit") or (
        word == "b" and bool(per_second) and not prefix.startswith(tuple("mgtp"))
    )
    is_bytes = word.lower().startswith("byte") or (word == "B" and per_second != "PS")
    if not (is_bits or is_bytes):
        stem = typed[1] + prefix.capitalize()
        raise ValueError(f"could mean bits or bytes; write {stem}b/s for bits, or {stem}B/s for bytes")
    return float(Decimal(typed[1]) * _BYTES[f"{prefix.lower()}b"] / (8 if is_bits else 1))


def parse_flops(value: object) -> float:
    """Parse a rate such as `700T` or `700 TFLOP/s`. The suffixes are decimal."""
    return float(_quantity(value, _FLOPS, "a rate such as 700T, 700TFLOPS or 7e14"))


def parse_tokens(value: object) -> float:
    """Parse a number of tokens, such as `15T` or `300B`. The suffixes are decimal, and B is a billion."""
    return float(_quantity(value, _TOKENS, "a number of tokens such as 15T, 300B or 1.4e12"))


def parse_number(value: object) -> float:
    return float(_quantity(value, {"": Decimal(1)}, "a number"))


def parse_seconds(value: object) -> float:
    """Parse a time such as `20ms` or `2min`. A bare number means seconds."""
    return float(_quantity(value, _SECONDS, "a time such as 20ms, 1.5s or 2min"))


def parse_fraction(value: object) -> float:
    return float(_quantity(value, {"": Decimal(1), "%": Decimal("0.01")}, "a fraction such as 0.25 or 25%"))


def ceil_div(numerator: int, denominator: int) -> int:
    """Return ceil(numerator / denominator), exactly even for integers too large for a float."""
    return -(-numerator // denominator)


def format_number(value: float) -> str:
    """Show three significant digits, but write a large number in full and not with an exponent."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def format_parameters(count: int) -> str:
    """Such as `8.03B`, as the names of models have it."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= 0.9995 * size:
            return f"{format_number(count / size)}{suffix}"
    return f"{count:,}"


def format_seconds(seconds: float) -> str:
    return f"{format_number(seconds)} s" if abs(seconds) >= 0.9995 else f"{format_number(seconds * 1e3)} ms"


def format_span(seconds: float) -> str:
    """Format a long time in minutes, hours or days."""
    for unit, length_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{format_number(seconds / length_s)} {unit}"
    return format_seconds(seconds)


def format_bytes(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{format_number(size_bytes)} {unit}"
        size_bytes /= 1024
    return f"{format_number(size_bytes)} TiB"


def rate_unit(rate: float, units: Sequence[tuple[float, str]] = RATE_UNITS) -> tuple[float, str]:
    """Return the largest of `units` of which this rate, rounded to three digits, is at least one."""
    return max((each for each in units if abs(rate) >= 0.9995 * each[0]), default=units[0])


def format_rate(bytes_per_s: float) -> str:
    size, unit = rate_unit(bytes_per_s)
    return f"{format_number(bytes_per_s / size)} {unit}"


def format_flops(flops_per_s: float) -> str:
    size, unit = rate_unit(flops_per_s, FLOP_UNITS)
    return f"{format_number(flops_per_s / size)} {unit}"


def format_value(value: float, unit: str) -> str:
    match unit:
        case "seconds":
            return format_seconds(value)
        case "bytes":
            return format_bytes(value)
        case "bytes/s":
            return format_rate(value)
        case "FLOP/s":
            return format_flops(value)
        case "fraction":
            return f"{value:.1%}"
        case "count":
            return format_number(value)
    return f"{format_number(value)} {unit}"


def plural(count: float, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:{',' if isinstance(count, int) else 'g'}} {noun}s"


def name_all(things: Sequence[object]) -> str:
    """Join names as `a, b and c`. A long list is truncated."""
    names = list(map(str, things))
    if len(names) > _MAX_NAMED + 1:
        names[_MAX_NAMED:] = [f"{len(names) - _MAX_NAMED:,} more"]
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def capitalized(text: str) -> str:
    """Begin a sentence with this text. Unlike `str.capitalize`, this keeps the case of the rest."""
    return text[:1].upper() + text[1:]


def uncapitalized(text: str) -> str:
    """Put a title, or a sentence, inside a sentence."""
    return text[:1].lower() + text[1:]


def format_change(value: float, unit: str, *, relative: bool) -> str:
    """A signed change, as a fraction of the value before it or else in the metric's own unit."""
    if relative:
        return f"{value:+.1%}" if value < 9 else f"x{format_number(value + 1)}"
    if unit == "fraction":
        return f"{value * 100:+.1f} pt"
    return ("+" if value >= 0 else "") + format_value(value, unit)


def natural_order(name: str) -> list[str | int]:
    """A key that sorts `node2` before `node10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def name_ranks(ranks: Sequence[object], hosts: Iterable[str] = ()) -> str:
    """Return `rank 1`, or `ranks 2 and 5 on node1`. A host may be given once for each of its ranks."""
    text, names = f"{'ranks' if len(ranks) > 1 else 'rank'} {name_all(ranks)}", list(dict.fromkeys(hosts))
    return f"{text} on {name_all(names)}" if names else text


def short_names(names: Sequence[str], longest: int) -> list[str]:
    """Shorten hosts' names for an axis or a heading, and keep the part in which they differ."""
    unqualified = [name.partition(".")[0] for name in names]
    if max(map(len, names)) > longest and len(set(unqualified)) == len(set(names)):
        names = unqualified
    if max(map(len, names)) <= longest:
        return list(names)
    shared_words = re.sub(r"[^-_.]*$", "", os.path.commonprefix(names))  # noqa: RUF071 (these are no paths)
    rests = [f"..{name.removeprefix(shared_words)}" if shared_words else name for name in names]
    half = (longest - 1) // 2
    return [each if len(each) <= longest else f"{each[:half]}…{each[half + 1 - longest :]}" for each in rests]
