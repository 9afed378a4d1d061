"""Child processes with line-based input and output, and a timeout on every operation."""

import contextlib
import os
import queue
import re
import select
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

EXCERPT_LINE_COUNT = 5
EXCERPT_WIDTH = 200
EXCERPT_PREFIX = "\n      | "
STATISTICS = re.compile(r"outboard: calls of process.*?posted calls that failed: \d+", re.DOTALL)

Command = Sequence[str | Path]


class Failure(Exception):
    """One check or measurement failed. The run continues with the others."""


class Process:
    """A command in its own process group. Standard error goes to `log`, and standard output also to a .out file."""

    def __init__(self, command: Command, log: Path) -> None:
        self.log = log
        with log.open("wb") as stderr:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._collect_stdout, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _collect_stdout(self) -> None:
        assert self._child.stdout
        with self._child.stdout as stdout, self.log.with_suffix(".out").open("wb", 0) as copy:
            for line in stdout:
                copy.write(line)
                self._lines.put(line.decode(errors="replace").rstrip("\n"))
        self._lines.put(None)

    def read_stderr(self) -> str:
        return self.log.read_text(errors="replace")

    def create_failure(self, message: str) -> Failure:
        """Appends the client's log lines and the end of standard error, without the statistics, to `message`."""
        text = STATISTICS.sub("", self.read_stderr())
        lines = [line[:EXCERPT_WIDTH] for line in text.splitlines() if line.strip(" ^~")]
        earlier, last = lines[:-EXCERPT_LINE_COUNT], lines[-EXCERPT_LINE_COUNT:]
        client_lines = list(dict.fromkeys(line for line in earlier if line.startswith("outboard:")))
        return Failure(EXCERPT_PREFIX.join([message, *client_lines[:EXCERPT_LINE_COUNT], *last]))

    def is_running(self) -> bool:
        return self._child.poll() is None

    def send_line(self, line: str) -> None:
        assert self._child.stdin
        if not self.is_running():
            raise self.create_failure(f"process already exited with status {self._child.returncode}")
        # If the process has just exited, the next read reports that.
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(f"{line}\n".encode())

    def _read_line_or_eof(self, timeout: float) -> str | None:
        try:
            return self._lines.get(timeout=timeout)
        except queue.Empty:
            self.kill()
            raise self.create_failure(f"no output within {timeout:g} s") from None

    def wait(self, timeout: float) -> int:
        """Returns the exit status without delay, for timing. `Popen.wait` with a timeout polls every 50 ms."""
        if self.is_running():
            with os.fdopen(os.pidfd_open(self.pid)) as pidfd:
                poller = select.poll()
                poller.register(pidfd, select.POLLIN)
                if not poller.poll(1000 * timeout):
                    self.kill()
                    raise self.create_failure(f"process did not exit within {timeout:g} s")
        return self._child.wait()

    def read_line(self, timeout: float) -> str:
        line = self._read_line_or_eof(timeout)
        if line is None:
            raise self.create_failure(f"process exited early with status {self.wait(timeout)}")
        return line

    def request(self, name: str, timeout: float) -> str:
        """Makes one request in the protocol of `serve.py`. Lines before the status line are part of the response."""
        self.send_line(name)
        lines: list[str] = []
        while True:
            line = self.read_line(timeout)
            status, _, response = line.partition(" ")
            if status == "ok":
                return "\n".join([*lines, response])
            if status == "error":
                raise self.create_failure(response[: 2 * EXCERPT_WIDTH])
            lines.append(line)

    def finish(self, timeout: float) -> list[str]:
        """Closes standard input, requires exit status 0, and returns the unread output lines."""
        assert self._child.stdin
        self._child.stdin.close()
        if status := self.wait(timeout):
            raise self.create_failure(f"exit status {status}")
        return list(iter(lambda: self._read_line_or_eof(timeout), None))

    def kill(self, grace_seconds: float = 0) -> None:
        if grace_seconds and self.is_running():
            self._child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(grace_seconds)
        # Once the child is reaped, its process ID may be reused.
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()
        assert self._child.stdin
        self._child.stdin.close()


def find_descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(stat.read_text(errors="replace").rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    pids = [ancestor]
    for pid in pids:
        pids.extend(children.get(pid, []))
    return pids[1:]


def get_cpu_seconds(pid: int) -> float:
    """Reads the CPU clock whose ID clock_getcpuclockid(3) returns. The ticks in /proc are too coarse."""
    return time.clock_gettime(~pid << 3 | 2)
