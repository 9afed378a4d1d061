"""Renders samples as Markdown tables."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from statistics import geometric_mean, median

import harness
from formatting import (
    format_median,
    format_missing,
    format_quantity,
    format_range,
    format_ratio,
    format_table,
    format_value,
    mark_if,
)
from harness import NATIVE
from rows import (
    APPLICATIONS,
    BASELINE,
    CALLS,
    COPIES,
    CUDASW,
    GIB,
    HELD_OUT,
    HOST_MEMORY,
    LATENCY_MODES,
    LATENCY_ROWS,
    MANAGED_RESIDENT,
    PINNING,
    RATE,
    ROWS,
    SCALING,
    SWEEP,
    TCP_MODEL,
    THREADS,
    UNITS,
    Row,
    format_size,
)
from samples import Round, Samples, compute_ratios, get_values

LINKS = harness.LINKS
MODES = (NATIVE, *LINKS)
HEADINGS = ["Native", "`shm`", "`tcp`", "`ivshmem`, a file", "`rdma`, modelled"]
MEAN_TARGETS = {"shm": 0.85, "tcp": 0.90, "rdma": 0.90}
MAX_SHM_RATIO = 1.05
# The published overhead on InfiniBand.
PUBLISHED_RATIO = 1.03
FABRIC_RATE = 25e9
MAX_MODEL_ERROR = 0.15
MAX_SCALING_RATIO = 1.2
MAX_RESIDENT_RATIO = 1.25
# Allows for the noise between two processes that run the same build.
MAX_BASELINE_RATIO = 1.05


def _get_targets(row: Row) -> dict[str, float | None]:
    shm = row.shm_target or (MAX_SHM_RATIO if row in APPLICATIONS else None)
    network = row.tcp_target
    return {"shm": shm, "tcp": network, "ivshmem": network, "rdma": PUBLISHED_RATIO if row == CUDASW else network}


def _format_rows(samples: Samples, part: str, rows: Iterable[Row]) -> list[list[str]]:
    lines = []
    for row in rows:
        if rounds := samples.get_rounds(part, row.name):
            targets, is_rate = _get_targets(row), row.unit == RATE
            cells = (
                format_value(row, rounds, link, targets[link]) if is_rate else format_ratio(rounds, link, targets[link])
                for link in LINKS
            )
            labelled = {"`shm`": targets["shm"], "others": targets["rdma"]}
            target_text = ", ".join(
                f"{label} {'≥' if is_rate else '≤'} {target:g}" for label, target in labelled.items() if target
            )
            lines.append([row.title, format_value(row, rounds, NATIVE), *cells, target_text])
    return lines


def _summarize_rows(samples: Samples, rows: Iterable[Row], *, relative: bool) -> list[list[str]]:
    """Returns table lines of medians. With `relative`, the link columns are ratios to native time."""

    def format_cell(row: Row, rounds: list[Round], mode: str) -> str:
        if relative and mode != NATIVE:
            values = compute_ratios(rounds, mode, NATIVE)
            return f"{median(values):.2f}" if values else format_missing(rounds, mode)
        values = [row.convert_to_unit(seconds) for seconds in get_values(rounds, mode)]
        return format_quantity(median(values), row.unit) if values else format_missing(rounds, mode)

    return [
        [row.title, *(format_cell(row, rounds, mode) for mode in MODES)]
        for row in rows
        if (rounds := samples.get_rounds("steady", row.name))
    ]


def _compute_suite_mean(suite: list[list[Round]], link: str, base_mode: str = NATIVE) -> float | None:
    """Returns the geometric mean of each application's median ratio, or `None` if one has no samples on `link`."""
    suite_ratios = [compute_ratios(rounds, link, base_mode) for rounds in suite]
    return geometric_mean(map(median, suite_ratios)) if all(suite_ratios) else None


def _get_suite_rounds(samples: Samples) -> list[list[Round]]:
    return [rounds for row in APPLICATIONS if row.in_suite and (rounds := samples.get_rounds("steady", row.name))]


def render_call_summary(samples: Samples) -> str:
    return format_table(["Median", *HEADINGS], _summarize_rows(samples, CALLS, relative=False))


def render_application_summary(samples: Samples) -> str:
    lines = _summarize_rows(samples, APPLICATIONS, relative=True)
    if suite := _get_suite_rounds(samples):
        cells = (f"{mean:.2f}" if (mean := _compute_suite_mean(suite, link)) else "" for link in LINKS)
        lines.append([f"Geometric mean of {len(suite)} applications", "", *cells])
    return format_table(["Application", *HEADINGS], lines)


def render_calls(samples: Samples) -> str:
    return format_table(["Measurement", *HEADINGS, "Targets"], _format_rows(samples, "steady", CALLS))


def render_applications(samples: Samples) -> str:
    lines = _format_rows(samples, "steady", APPLICATIONS)
    if suite := _get_suite_rounds(samples):
        cells = []
        for link in LINKS:
            mean = _compute_suite_mean(suite, link)
            cells.append(mark_if(f"{mean:.3f}", mean > MEAN_TARGETS.get(link, mean)) if mean else "")
        target_text = ", ".join(f"`{link}` ≤ {target:g}" for link, target in MEAN_TARGETS.items())
        lines.append([f"Geometric mean of {len(suite)} applications", "", *cells, target_text])
    return format_table(["Measurement", *HEADINGS, "Targets"], lines)


def render_held_out(samples: Samples) -> str:
    return format_table(["Measurement", *HEADINGS], [line[:-1] for line in _format_rows(samples, "further", HELD_OUT)])


def render_start_to_exit(samples: Samples) -> str:
    lines = []
    for row in APPLICATIONS:
        if rounds := samples.get_rounds("whole", row.name):
            native = (
                format_median(values, "s") if (values := get_values(rounds, NATIVE)) else format_missing(rounds, NATIVE)
            )
            cells = (format_ratio(rounds, link, MAX_SHM_RATIO if link == "shm" else None) for link in LINKS)
            lines.append([row.title.partition(", per ")[0], native, *cells])
    return format_table(["From start to exit", *HEADINGS], lines)


def render_traffic(samples: Samples) -> str:
    lines = []
    for row in APPLICATIONS:
        rounds, byte_counts = (
            samples.get_rounds("steady", row.name),
            get_values(samples.get_rounds("traffic", row.name), "rdma"),
        )
        if byte_counts and (native := get_values(rounds, NATIVE)):
            lower_bound = 1 + byte_counts[0] / FABRIC_RATE / median(native)
            cells = [
                f"{byte_counts[0] / UNITS['MB']:.1f} MB",
                f"{lower_bound:.3f}",
                format_ratio(rounds, "rdma", lower_bound * PUBLISHED_RATIO),
            ]
            lines.append([row.title, *cells, f"≤ {lower_bound * PUBLISHED_RATIO:.3f}"])
    return format_table(["Measurement", "Bytes", "Lower bound at 25 GB/s", HEADINGS[-1], "Target"], lines)


def render_tcp_model(samples: Samples) -> str:
    lines = [
        [row.title, format_range(values, 1 - MAX_MODEL_ERROR, 1 + MAX_MODEL_ERROR)]
        for row in ROWS.values()
        if (values := compute_ratios(samples.get_rounds("steady", row.name), TCP_MODEL, "tcp"))
    ]
    fabric = samples.get_rounds("tcp-model", "fabric")
    setting = (
        " at {delay:.1f} µs, {up:.1f} GB/s upload and {down:.1f} GB/s download".format_map(fabric[0]) if fabric else ""
    )
    return format_table(["Measurement", f"Modelled time{setting}, relative to `tcp`"], lines)


def render_latency(samples: Samples) -> str:
    lines = [
        [row.title, *(format_ratio(rounds, mode) for mode in LATENCY_MODES)]
        for row in LATENCY_ROWS
        if (rounds := samples.get_rounds("delay", row.name))
    ]
    return format_table(
        ["Modelled round trip", *(f"{microseconds} µs" for microseconds in LATENCY_MODES.values())], lines
    )


def get_copy_rates(samples: Samples, copy: str, mode: str) -> dict[int, list[float]]:
    """Returns the GB/s of one kind of copy in each round, by size."""
    rows = [row for row in SWEEP if row.name.startswith(copy)]
    values = {
        row.size_bytes: list(map(row.convert_to_unit, get_values(samples.get_rounds("sweep", row.name), mode)))
        for row in rows
    }
    return {size: round_rates for size, round_rates in values.items() if round_rates}


def render_bandwidth_drops(samples: Samples) -> str:
    def format_worst_step(copy: str, mode: str) -> str:
        curve = [(size, median(round_rates)) for size, round_rates in get_copy_rates(samples, copy, mode).items()]
        steps = [(after / before, size) for (_, before), (size, after) in pairwise(curve)]
        return f"{min(steps)[0]:.2f} at {format_size(min(steps)[1])}" if steps else ""

    lines = [
        [copy.capitalize().replace("-", " "), *(format_worst_step(copy, mode) for mode in MODES)] for copy in COPIES
    ]
    header = ["Lowest bandwidth relative to a quarter of the size", *HEADINGS]
    return format_table(header, [line for line in lines if any(line[1:])])


def render_threads(samples: Samples) -> str:
    lines = [
        [row.title, *(format_value(row, rounds, mode) for mode in MODES)]
        for row in THREADS
        if (rounds := samples.get_rounds("sweep", row.name))
    ]
    return format_table(["Measurement", *HEADINGS], lines)


def render_resource_limits(samples: Samples) -> str:
    lines = []

    def add_line(title: str, rounds: list[Round], format_cell: Callable[[list[float], bool], str], limit: str) -> None:
        """The second argument of `format_cell` is whether the limit applies, which is false for the native mode."""
        cells = (
            format_cell(values, mode != NATIVE)
            if (values := get_values(rounds, mode))
            else format_missing(rounds, mode)
            for mode in MODES
        )
        lines.extend([[title, *cells, limit]] if rounds else [])

    def create_megabyte_formatter(limit: float) -> Callable[[list[float], bool], str]:
        return lambda values, has_limit: mark_if(
            f"{values[0] / UNITS['MB']:.1f} MB", has_limit and values[0] >= limit * 1e6
        )

    def format_added_time(values: list[float], has_limit: bool) -> str:
        return mark_if(
            f"{median(values):+.2f} µs ({min(values):+.2f} to {max(values):+.2f})", has_limit and median(values) >= 1
        )

    title = "Throughput of eight clients relative to one, on two cores"
    add_line(
        title,
        samples.get_rounds("crowd", "share"),
        lambda values, has_limit: format_range(values, 0.8 if has_limit else None),
        "≥ 0.8",
    )
    add_line(
        "Memory that CUDA adds to a process",
        samples.get_rounds("memory", "footprint"),
        create_megabyte_formatter(64),
        "< 64 MB",
    )
    for side in ("client", "server"):
        add_line(
            f"{side.capitalize()} memory growth over 10 million calls",
            samples.get_rounds("memory", f"{side}-growth"),
            create_megabyte_formatter(1),
            "< 1 MB",
        )
    for plain, pinning in PINNING:
        pairs = zip(samples.get_rounds("sweep", plain.name), samples.get_rounds("sweep", pinning.name), strict=False)
        differences: list[Round] = [
            {mode: (new - old) * 1e6 if old and (new := after[mode]) else None for mode, old in before.items()}
            for before, after in pairs
        ]
        add_line(f"{plain.title}: added by 8 GiB of pinned memory", differences, format_added_time, "< 1 µs")
    return format_table(["Measurement", *HEADINGS, "Limit"], lines)


def render_host_memory(samples: Samples) -> str:
    return format_table(["Measurement", *HEADINGS, "Targets"], _format_rows(samples, "host-memory", HOST_MEMORY))


def render_host_memory_scaling(samples: Samples) -> str:
    def get_median(row: Row, mode: str) -> float | None:
        values = get_values(samples.get_rounds("host-memory", row.name), mode)
        return median(values) if values else None

    def format_growth(smallest: Row, row: Row, mode: str) -> str:
        if not (base := get_median(smallest, mode)) or not (seconds := get_median(row, mode)):
            return format_missing(samples.get_rounds("host-memory", row.name), mode)
        if row in SCALING["registered"]:
            milliseconds = 1e3 * (seconds - base) * GIB / (row.size_bytes - smallest.size_bytes)
            return mark_if(f"{milliseconds:+.3f} ms", milliseconds >= 1)
        return mark_if(f"{seconds / base:.2f}", seconds / base > MAX_SCALING_RATIO)

    lines = []
    for kind, (smallest, *larger) in SCALING.items():
        for row in larger:
            title = f"Time to update one word of {kind} memory: "
            if kind == "registered":
                title, limit = f"{title}increase per GiB", "< 1 ms"
            else:
                title += f"{format_size(row.size_bytes)} relative to {format_size(smallest.size_bytes)}"
                limit = f"≤ {MAX_SCALING_RATIO}"
            lines.append([title, *(format_growth(smallest, row, mode) for mode in MODES), limit])
    rounds = samples.get_rounds("host-memory", MANAGED_RESIDENT.name)
    cells = (
        mark_if(f"{ratio:.2f}", ratio > MAX_RESIDENT_RATIO)
        if (ratio := get_median(MANAGED_RESIDENT, mode)) is not None
        else format_missing(rounds, mode)
        for mode in MODES
    )
    lines.append([MANAGED_RESIDENT.title, *cells, f"≤ {MAX_RESIDENT_RATIO}"])
    return format_table(["Measurement", *HEADINGS, "Limit"], [line for line in lines if any(line[1:-1])])


def render_baseline(samples: Samples) -> str:
    """Compares each row's time with that of the --baseline build in the same round."""
    rounds_by_row = {row: samples.get_rounds("steady", row.name) for row in CALLS + APPLICATIONS}
    measured_modes = {mode for rounds in rounds_by_row.values() for values in rounds for mode in values}
    links = [link for link in harness.LINKS if link + BASELINE in measured_modes]
    lines = [
        [row.title, *(format_ratio(rounds, link, MAX_BASELINE_RATIO, link + BASELINE) for link in links)]
        for row, rounds in rounds_by_row.items()
    ]
    if links and (suite := _get_suite_rounds(samples)):
        means = (_compute_suite_mean(suite, link, link + BASELINE) for link in links)
        lines.append(
            [f"Geometric mean of {len(suite)} applications", *(f"{mean:.3f}" if mean else "" for mean in means)]
        )
    header = ["Time relative to the baseline build", *(f"`{link}`" for link in links)]
    return format_table(header, [line for line in lines if any(line[1:])])


# The keys are the marker names in the manual's pages.
TABLES = {
    "calls": render_calls,
    "applications": render_applications,
    "host_memory": render_host_memory,
    "host_memory_scaling": render_host_memory_scaling,
    "traffic": render_traffic,
    "whole": render_start_to_exit,
    "further": render_held_out,
    "delay": render_latency,
    "tcp_model": render_tcp_model,
    "bandwidth_drops": render_bandwidth_drops,
    "threads": render_threads,
    "limits": render_resource_limits,
}
SUMMARY_TABLES = {"call_summary": render_call_summary, "application_summary": render_application_summary}


def render_all(samples: Samples) -> str:
    runs = (
        f"{run['machine']}. {'Under' if run['leases'] else 'Without'} leases.{' Brief.' * bool(run['brief'])}"
        for run in samples.runs
    )
    rendered = (render(samples) for render in (*TABLES.values(), render_baseline))
    return "\n\n".join([*dict.fromkeys(runs), *filter(None, rendered)])
