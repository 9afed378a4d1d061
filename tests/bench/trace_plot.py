"""Draws the manual's picture of a trace. The arguments are a file from `outboard run --trace` and the output."""

# mypy: disable-error-code="import-not-found"

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# The picture shows this many microseconds before and after the start of one kernel.
MARGINS = (130, 260)
COLORS = {"call": "#9ecae1", "wait": "#fdd0a2", "memory": "#a1d99b", "kernel": "#bcbddc"}
MIN_LABEL_FRACTION = 0.06


def main() -> None:
    trace_path, image_path = map(Path, sys.argv[1:])
    events = json.loads(trace_path.read_text())
    track_names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    kernel_starts = sorted(event["ts"] for event in events if event.get("cat") == "kernel")
    kernel_start = kernel_starts[len(kernel_starts) * 3 // 5]
    start, end = kernel_start - MARGINS[0], kernel_start + MARGINS[1]
    rows: dict[str, int] = {"Calls": 0, "Waits": 1}
    figure, axes = plt.subplots(figsize=(10, 2.2), layout="constrained")
    for event in (event for event in events if event["ph"] == "X" and start - event["dur"] < event["ts"] < end):
        row = rows.setdefault(track_names.get(event["tid"], f"{event['cat'].title()}s"), len(rows))
        left, width = (event["ts"] - start) / 1000, event["dur"] / 1000
        axes.barh(row, width, left=left, color=COLORS[event["cat"]], edgecolor="#555555", linewidth=0.4)
        if event["dur"] > MIN_LABEL_FRACTION * (end - start):
            axes.text(left + width / 2, row, event["name"], ha="center", va="center", fontsize=6.5, clip_on=True)
    axes.set(yticks=list(rows.values()), yticklabels=list(rows), xlim=(0, (end - start) / 1000), xlabel="ms")
    axes.invert_yaxis()
    figure.savefig(image_path, dpi=110)


if __name__ == "__main__":
    main()
