"""Formats Markdown tables and their cells. A value that misses its target is bold."""

from statistics import median

from harness import NATIVE
from rows import Row
from samples import Round, compute_ratios, get_values


def format_table(header: list[str], lines: list[list[str]]) -> str:
    """Omits the columns that are empty in every line."""
    columns = [index for index in range(len(header)) if any(line[index] for line in lines)]
    rows = (header, ["---"] * len(header), *lines)
    rendered = (f"| {' | '.join(row[index] for index in columns)} |" for row in rows)
    return "\n".join(rendered) if lines else ""


def mark_if(text: str, is_missed: bool) -> str:
    return f"**{text}**" if is_missed else text


def format_missing(rounds: list[Round], mode: str) -> str:
    """Returns the cell of a mode without samples, which either failed or did not run."""
    return "**failed**" if any(values.get(mode, 0) is None for values in rounds) else ""


def format_quantity(value: float, unit: str) -> str:
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{digits}f} {unit}"


def format_median(values: list[float], unit: str) -> str:
    """Returns the median, ± half the range."""
    return f"{format_quantity(median(values), unit)} ±{(max(values) - min(values)) / 2 / median(values):.0%}"


def format_range(values: list[float], minimum: float | None = None, maximum: float | None = None) -> str:
    """Returns the median and the range. The median's target is `minimum` to `maximum`."""
    middle = median(values)
    is_missed = (minimum is not None and middle < minimum) or (maximum is not None and middle > maximum)
    return mark_if(f"{middle:.3f} ({min(values):.2f}–{max(values):.2f})", is_missed)


def format_ratio(rounds: list[Round], mode: str, maximum: float | None = None, base_mode: str = NATIVE) -> str:
    if ratios := compute_ratios(rounds, mode, base_mode):
        return format_range(ratios, maximum=maximum)
    return format_missing(rounds, mode)


def format_value(row: Row, rounds: list[Round], mode: str, minimum: float | None = None) -> str:
    if not (values := [row.convert_to_unit(sample) for sample in get_values(rounds, mode)]):
        return format_missing(rounds, mode)
    return mark_if(format_median(values, row.unit), minimum is not None and median(values) < minimum)
