"""Checks that training continues through a 10 s link outage, with the same losses and weights as on a local GPU.

A proxy on loopback resets every socket in the middle of a step, and then each new socket until the outage ends.
"""

import argparse
import contextlib
import socket
import struct
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import NATIVE, Cluster, split_commas, start_cluster
from process import Command, Failure, Process

OUTAGE_SECONDS = 10
LINES_BEFORE_OUTAGE = 10
TIMEOUT_SECONDS = 40
TRAINING = [sys.executable, str(Path(__file__).with_name("outage_training.py"))]


class Proxy:
    def __init__(self, port: int) -> None:
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), ("127.0.0.1", port)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._is_down = threading.Event()
        self._sockets: list[socket.socket] = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self) -> None:
        while True:
            client_socket = self._listener.accept()[0]
            # With a zero linger time, closing the socket sends a reset.
            client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if self._is_down.is_set():
                client_socket.close()
                continue
            server_socket = socket.create_connection(self._target)
            server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for source, sink in ((client_socket, server_socket), (server_socket, client_socket)):
                self._sockets.append(source)
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._forward, args=(source, sink), daemon=True).start()

    def _forward(self, source: socket.socket, sink: socket.socket) -> None:
        """An orderly shutdown means that the peer has exited, so it is not forwarded during an outage."""
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                sink.sendall(data)
            if not self._is_down.is_set():
                sink.shutdown(socket.SHUT_WR)

    def interrupt(self, seconds: float) -> None:
        self._is_down.set()
        while self._sockets:
            with self._sockets.pop() as connection, contextlib.suppress(OSError):
                # Wakes the reading thread, which would keep the socket open, without sending anything.
                connection.shutdown(socket.SHUT_RD)
        time.sleep(seconds)
        self._is_down.clear()


def collect_lines(process: Process, earlier_lines: list[str]) -> list[str]:
    return earlier_lines + process.finish(TIMEOUT_SECONDS)


def run_with_outage(cluster: Cluster, link: str, command: Command) -> tuple[list[str], str]:
    """Returns the program's output lines, and the client's log line about the outage."""
    proxy = Proxy(tomllib.loads(cluster.config.read_text())["node"][0]["gpu_port"])
    outage_file = cluster.work_directory / f"outage-{link}"
    process = cluster.start(
        "outage", link, ["env", f"OUTBOARD_SERVER={proxy.address}", f"FABRIC_OUTAGE_FILE={outage_file}", *command]
    )
    earlier_lines = [process.read_line(TIMEOUT_SECONDS) for _ in range(LINES_BEFORE_OUTAGE)]
    # Starts the outage partway through the next step.
    time.sleep(0.03)
    outage_file.touch()
    threading.Timer(OUTAGE_SECONDS - 0.5, outage_file.unlink).start()
    proxy.interrupt(OUTAGE_SECONDS)
    lines = collect_lines(process, earlier_lines)
    resumed = [
        line for line in process.read_stderr().splitlines() if f"resumed over {link} after {OUTAGE_SECONDS}." in line
    ]
    if not resumed:
        raise process.create_failure("the client did not resume within a second of the end of the outage")
    return lines, resumed[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", type=split_commas, default=["tcp", "rdma"], help="default: tcp,rdma")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep every process's standard error here")
    parser.add_argument("--reference", default=NATIVE, help="mode of the run without an outage; default: native")
    parser.add_argument("command", nargs="*", default=TRAINING, help="another program that prints its progress")
    options, failure_count = parser.parse_args(), 0
    with start_cluster(options.links, options.logs) as cluster, ThreadPoolExecutor() as pool:
        runs = {link: pool.submit(run_with_outage, cluster, link, options.command) for link in options.links}
        expected = collect_lines(cluster.start("reference", options.reference, options.command), [])
        for link, run in runs.items():
            try:
                lines, resumed = run.result()
                if lines != expected:
                    raise Failure(
                        f"last line is {lines[-1]}, expected {expected[-1]} as in the {options.reference} run"
                    )
                print(f"{link}: ok, all {len(lines)} lines equal, the last {lines[-1]}\n  {resumed}")
            except Failure as failure:
                print(f"{link}: FAILED, {failure}")
                failure_count += 1
    return failure_count


if __name__ == "__main__":
    sys.exit(main())
