"""Prints the tables of saved samples, or writes them into the manual and draws its plots."""

import argparse
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu"))

import samples
import tables

CAPTIONS = {"delay": "Application time against link latency", "bandwidth": "Bandwidth against size"}


def replace_section(page: str, name: str, text: str) -> str:
    """Replaces the text between `<!-- NAME -->` and `<!-- end -->`."""
    filled, count = re.subn(
        f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", lambda match: f"{match[1]}{text}\n{match[2]}", page
    )
    if count != 1:
        sys.exit(f"the page has {count} sections from <!-- {name} --> to <!-- end -->, expected 1")
    return filled


def write_tables(path: Path, renderers: Mapping[str, Callable[[samples.Samples], str]], saved: samples.Samples) -> None:
    """Replaces each marked table in the page at `path`, except those for which `saved` has no samples."""
    page = path.read_text()
    for name, render_table in renderers.items():
        if text := render_table(saved):
            page = replace_section(page, name, f"\n{text}\n")
    path.write_text(page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="SAMPLES", help="a later run's row replaces an earlier")
    parser.add_argument("--page", type=Path, help="the page of full tables and plots, which need matplotlib")
    parser.add_argument("--summary-page", type=Path, help="the page of summary tables, updated along with --page")
    parser.add_argument("--format", choices=("svg", "png"), default="svg", help="the plots' file format")
    options = parser.parse_args()
    saved = samples.load_samples(options.files)
    if not options.page:
        print(tables.render_all(saved))
        return
    if any(run["brief"] for run in saved.runs):
        sys.exit("some samples are from a run with --brief, whose sizes differ from those on the page")
    import plots

    if options.summary_page:
        write_tables(options.summary_page, tables.SUMMARY_TABLES, saved)
    write_tables(options.page, tables.TABLES, saved)
    page = options.page.read_text()
    for name in plots.save_plots(saved, options.page.parent, options.format):
        page = replace_section(page, f"{name} plot", f"\n![{CAPTIONS[name]}]({name}.{options.format})\n")
    options.page.write_text(page)


if __name__ == "__main__":
    main()
