"""The performance page's two plots. Lines join medians, and bands show the range of the rounds."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from harness import NATIVE
from rows import COPIES, LATENCY_MODES, LATENCY_ROWS, format_size
from samples import Samples, compute_ratios
from tables import HEADINGS, MODES, get_copy_rates

# Keeps SVG text as text, and makes the output reproducible.
rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "outboard", "font.size": 9, "grid.color": "0.9"})
rcParams.update({"axes.grid": True, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False})
# The Okabe-Ito palette, which is distinguishable with colour blindness.
COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999999")
MARKERS = "osD^vPX*"


def _draw_series(axes: Any, points: Mapping[int, list[float]], label: str, style: int) -> None:
    if points:
        x_values, rounds, colour = list(points), list(points.values()), COLOURS[style]
        axes.plot(x_values, list(map(median, rounds)), color=colour, marker=MARKERS[style], markersize=4, label=label)
        axes.fill_between(x_values, list(map(min, rounds)), list(map(max, rounds)), color=colour, alpha=0.15, lw=0)


def plot_latency(samples: Samples) -> Any:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for style, row in enumerate(LATENCY_ROWS):
        ratios = {
            latency: compute_ratios(samples.get_rounds("delay", row.name), mode, NATIVE)
            for mode, latency in LATENCY_MODES.items()
        }
        _draw_series(
            axes,
            {latency: values for latency, values in ratios.items() if values},
            row.title.partition(", per ")[0],
            style,
        )
    if not axes.lines:
        return None
    axes.axhline(1, color="0.4", linestyle=":")
    axes.set(yscale="log", xlabel="Round trip, µs", ylabel="Time relative to native")
    axes.set_title("Application time against link latency, on the modelled fabric at 25 GB/s")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside right center")
    return figure


def plot_bandwidth(samples: Samples) -> Any:
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = list(figure.subplots(2, 2, sharex=True, sharey=True).flat)
    sizes = [4 << 6 * step for step in range(6)]
    for axes, copy in zip(panels, COPIES, strict=True):
        for style, (mode, heading) in enumerate(zip(MODES, HEADINGS, strict=True)):
            _draw_series(axes, get_copy_rates(samples, copy, mode), heading.replace("`", ""), style)
        axes.set(xscale="log", title=copy.capitalize().replace("-", " "), ylabel="GB/s", xlabel="Size of the copy")
        axes.set_xticks(sizes, [format_size(size) for size in sizes])
        axes.minorticks_off()
        axes.label_outer()
    if not panels[0].lines:
        return None
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(MODES))
    return figure


def save_plots(samples: Samples, output_directory: Path, suffix: str) -> list[str]:
    """Saves the plots that have samples, and returns their names."""
    plots = {"delay": plot_latency, "bandwidth": plot_bandwidth}
    figures = {name: figure for name, plot in plots.items() if (figure := plot(samples))}
    for name, figure in figures.items():
        figure.savefig(output_directory / f"{name}.{suffix}", metadata={"Date": None, "Creator": None})
    return list(figures)
