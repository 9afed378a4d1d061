"""Checks that relative Markdown links, their anchors, and paths under `docs/` mentioned in any file exist."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FENCED_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
# Requires a file extension, which excludes directories and references to other projects' documentation.
DOCS_PATH = re.compile(r"(?<![\w-])docs/[\w./-]+\.(?:md|jsonl?|svg)\b(?:#[\w-]+)?")
URL = re.compile(r"https?://\S+")
# Frozen fixtures keep the paths of the release that wrote them.
FIXTURE_DIRECTORY = "tests/compat/"


def strip_code_blocks(text: str) -> str:
    """Removes fenced code blocks, preserving line numbers."""
    return FENCED_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)


def list_anchors(page: Path) -> set[str]:
    """Returns the anchor of each heading, as GitHub generates it."""
    headings = HEADING.findall(strip_code_blocks(page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_references(path: Path) -> Iterator[tuple[int, str, Path]]:
    """Yields the line number, text and base directory of each reference in the file at `path`."""
    text = path.read_text(errors="replace")
    for line_number, line in enumerate(URL.sub("", text).split("\n"), 1):
        yield from ((line_number, reference, ROOT) for reference in DOCS_PATH.findall(line))
    # Markdown elsewhere is generator input, whose links are checked in the generated page.
    if path.suffix == ".md" and (path.parent == ROOT or path.is_relative_to(ROOT / "docs")):
        for line_number, line in enumerate(strip_code_blocks(text).split("\n"), 1):
            yield from ((line_number, reference, path.parent) for reference in RELATIVE_LINK.findall(line))


def find_errors(path: Path) -> Iterator[str]:
    for line_number, reference, base_directory in find_references(path):
        file_name, _, anchor = reference.partition("#")
        target = base_directory / file_name if file_name else path
        location = f"{path.relative_to(ROOT)}:{line_number}"
        if not target.exists():
            yield f"{location}: {reference}: file does not exist"
        elif anchor and anchor not in list_anchors(target):
            yield f"{location}: {reference}: anchor does not exist"


def main() -> None:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    paths = [ROOT / name for name in names if not name.startswith(FIXTURE_DIRECTORY)]
    errors = [error for path in paths if path.is_file() for error in find_errors(path)]
    if errors:
        sys.exit("\n".join(dict.fromkeys(errors)))


if __name__ == "__main__":
    main()
