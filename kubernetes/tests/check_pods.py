"""Installs the chart, and runs pods on simulated GPUs. usage: check_pods.py POD_COUNT SEED"""

import contextlib
import functools
import json
import os
import random
import re
import signal
import statistics
import sys
import time
from datetime import datetime
from pathlib import Path

from cluster import (
    ADDRESS,
    CONFIG,
    GPU_BYTES,
    KEYS,
    NAMESPACE,
    PODS,
    RESOURCES,
    SERVER_PORTS,
    TIMEOUT_SECONDS,
    Cluster,
    list_leases,
    run_command,
    run_outboard,
    wait_until,
)

SERVERS = ",".join(f"{ADDRESS}:{port}" for port in SERVER_PORTS.values())
MIG_LAYOUT = "mig = [{ gpus = [0], instances = ['3g.40gb', '1g.10gb'] }]"
MAX_UNFINISHED_PODS = 16
FAULTS = ["pod", "controller", "plugin", "kubelet", "server"]
PODS_PER_FAULT = 10
# A usage record's times are rounded to milliseconds, and come from two clocks.
TIME_TOLERANCE_MILLIS = 5


def install_chart(cluster: Cluster) -> None:
    create_secret = "kubectl --namespace outboard create secret generic"
    run_command("kubectl create namespace outboard")
    run_command(f"kubectl create namespace {NAMESPACE}")
    run_command(f"{create_secret} outboard-reader --from-file {KEYS}/reader.pem")
    run_command(f"{create_secret} outboard-tenants --from-file {NAMESPACE}.pem={KEYS}/tenant-{NAMESPACE}.pem")
    run_command(
        f"helm install outboard kubernetes/chart --namespace outboard --wait --timeout {TIMEOUT_SECONDS}s"
        f" --set image=localhost/outboard-dra:0.1.0 --set servers={{{SERVERS}}}"
    )
    wait_until("the devices", lambda: len(cluster.list_devices()) == 4)
    cluster.create_template("whole", {"deviceClassName": "gpu.outboard.org"})
    cluster.create_template("all", {"deviceClassName": "gpu.outboard.org", "count": 4})
    share = {"deviceClassName": "share.outboard.org", "capacity": {"requests": {"memory": "20Gi"}}}
    cluster.create_template("share", dict(share))


def check_device_kinds(cluster: Cluster) -> None:
    delays = []
    for index, template in enumerate(["whole", "share", "all", "whole", "share"]):
        cluster.create_pod(name := f"{template}-{index}", template)
        log = cluster.wait_for_exit(name)
        assert "PASS" in log, log
        scheduled = next(event for event in cluster.list_events(name) if event["reason"] == "Scheduled")
        result_time = next(line for line in log.splitlines() if "saxpy" in line).split()[0]
        scheduled_time = scheduled["eventTime"] or scheduled["firstTimestamp"]
        delays.append((datetime.fromisoformat(result_time) - datetime.fromisoformat(scheduled_time)).total_seconds())
    print(f"From scheduling to the first result: median {statistics.median(delays):.1f} s, at most {max(delays):.1f} s")


def check_guide_example(cluster: Cluster) -> None:
    """Runs the guide's manifest, with the demo program instead of PyTorch."""
    manifest = Path("docs/guides/kubernetes.md").read_text().split("```yaml\n")[1].split("```")[0]
    manifest = re.sub("command: .*", "command: [demo]", manifest.replace("pytorch/pytorch", "localhost/pod:0.1.0"))
    run_command("kubectl apply --filename -", manifest)
    assert "PASS" in cluster.wait_for_exit("pytorch")


def check_every_gpu_is_used(cluster: Cluster) -> None:
    """Three whole GPUs and four shares fill the cluster, and one more pod waits."""
    for index, template in enumerate(["whole"] * 3 + ["share"] * 4):
        cluster.create_pod(f"holder-{index}", template, "sleep 600 | hold 16")
        cluster.wait_for_event(f"holder-{index}", "Successfully assigned")
    wait_until("every program", lambda: all("ready" in cluster.read_log(f"holder-{index}") for index in range(7)))
    cluster.create_pod("queued", "share")
    cluster.wait_for_event("queued", "cannot allocate all claims")
    cluster.send_request("DELETE", f"{PODS}/holder-6")
    assert "PASS" in cluster.wait_for_exit("queued")


def check_quota(cluster: Cluster) -> None:
    original_text = CONFIG.read_text()
    CONFIG.write_text(f"{original_text}[[tenant]]\nname = '{NAMESPACE}'\nmax_gpus = 1\n")
    cluster.create_pod("first", "share", "sleep 600 | hold 16")
    wait_until("the first program", lambda: "ready" in cluster.read_log("first"))
    cluster.create_pod("second", "share")
    cluster.wait_for_event("second", "would exceed the quota")
    CONFIG.write_text(f"{original_text}[[tenant]]\nname = '{NAMESPACE}'\n")
    assert "PASS" in cluster.wait_for_exit("second")


def check_mig(cluster: Cluster) -> None:
    """Leaves a GPU partitioned."""
    CONFIG.write_text(CONFIG.read_text().replace("name = 'gpu1'\n", f"name = 'gpu1'\n{MIG_LAYOUT}\n"))
    cluster.restart_process("gpu1")
    selector = {"cel": {"expression": "device.attributes['outboard.org'].profile == '1g.10gb'"}}
    cluster.create_template("mig", {"deviceClassName": "mig.outboard.org", "selectors": [selector]})
    cluster.create_pod("instance", "mig", "demo && sleep 600")
    wait_until("the program", lambda: "PASS" in cluster.read_log("instance"))
    assert [lease["kind"] for lease in list_leases()] == [{"mig": {"profile": "1g.10gb"}}]


def check_isolation(cluster: Cluster) -> None:
    cluster.create_pod("owner", "share", "sleep 600 | hold 16")
    wait_until("the owner's program", lambda: "ready" in cluster.read_log("owner"))
    [lease] = list_leases()
    assert (lease["tenant"], lease["kind"]) == (NAMESPACE, {"share": {"memory": 20 << 30}}), lease
    attempts = [f"OUTBOARD_SERVER={server} OUTBOARD_LEASE={lease['holder']} demo" for server in SERVERS.split(",")]
    cluster.create_pod("other", "share", "; ".join([*attempts, "OUTBOARD_LEASE= demo"]))
    log = cluster.wait_for_exit("other")
    assert "holds no lease" in log and "valid only for its own lease" in log and "PASS" not in log, log


def check_drain(cluster: Cluster) -> None:
    run_outboard("gpu drain gpu0")
    wait_until("the drained devices to be withdrawn", lambda: len(cluster.list_devices()) == 2)
    run_outboard("gpu undrain gpu0")
    wait_until("the devices to return", lambda: len(cluster.list_devices()) == 4)


def check_gpu_fault(cluster: Cluster) -> None:
    fault_path = Path("/dev/shm/outboard-sim-gpu0/fault-0")
    fault_path.write_text("lost")
    wait_until("the faulty device to be withdrawn", lambda: len(cluster.list_devices()) == 3)
    fault_path.write_text("")
    wait_until("the device to return", lambda: len(cluster.list_devices()) == 4)


def check_gpu_taken_before_scheduling(cluster: Cluster) -> None:
    run_outboard("gpu lease outsider --gpus 4")
    wait_until("the leased devices to be withdrawn", lambda: not cluster.list_devices())
    cluster.create_pod("pending", "whole")
    cluster.wait_for_event("pending", "leased outside Kubernetes")
    run_outboard("gpu release outsider")
    assert "PASS" in cluster.wait_for_exit("pending")


def check_gpu_taken_after_scheduling(cluster: Cluster) -> None:
    wait_until("the devices", lambda: len(cluster.list_devices()) == 4)
    cluster.processes["kubelet"].send_signal(signal.SIGSTOP)
    cluster.create_pod("late", "whole")
    cluster.wait_for_event("late", "Successfully assigned")
    run_outboard("gpu lease outsider --gpus 4")
    cluster.processes["kubelet"].send_signal(signal.SIGCONT)
    cluster.wait_for_event("late", "got it first")
    run_outboard("gpu release outsider")
    assert "PASS" in cluster.wait_for_exit("late")


def kill_driver(component: str) -> bool:
    """Returns whether it was running. /proc shows only this PID namespace."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            arguments = path.read_bytes().split(b"\0")
            if arguments[0] == b"outboard-dra" and component.encode() in arguments:
                os.kill(int(path.parent.name), signal.SIGKILL)
                return True
    return False


def check_faults(cluster: Cluster, pod_count: int, rng: random.Random) -> None:
    templates = [rng.choice(["whole", "share", "share", "share"]) for _ in range(pod_count)]
    fault_indices = sorted(rng.sample(range(pod_count), pod_count // PODS_PER_FAULT))
    faults = [FAULTS[index % len(FAULTS)] for index in range(len(fault_indices))]
    rng.shuffle(faults)
    created_count, passed, last_progress = 0, set[str](), time.monotonic()
    while len(passed) < pod_count:
        assert time.monotonic() < last_progress + TIMEOUT_SECONDS, f"no pod finishes: {cluster.list_phases()}"
        phases = {name: phase for name, phase in cluster.list_phases().items() if name not in passed}
        for name in [name for name, phase in phases.items() if phase == "Succeeded"]:
            assert "PASS" in cluster.read_log(name), name
            cluster.send_request("DELETE", f"{PODS}/{name}")
            passed.add(name)
            last_progress = time.monotonic()
        while created_count < min(pod_count, len(passed) + MAX_UNFINISHED_PODS):
            # A program that starts while its server is down fails, and runs again.
            cluster.create_pod(f"pod-{created_count}", templates[created_count], restartPolicy="OnFailure")
            created_count += 1
        while faults and fault_indices[-len(faults)] <= len(passed):
            fault, choice, downtime_seconds = faults.pop(), rng.random(), rng.uniform(0, 3)
            if fault == "pod":
                cluster.create_pod(name := f"victim-{len(faults)}", "share", "sleep 600 | hold 16")
                wait_for_victim(cluster, name, is_running=choice < 0.5)
                cluster.send_request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
            elif fault in ("controller", "plugin"):
                wait_until(f"a running {fault}", functools.partial(kill_driver, fault))
            else:
                name = "kubelet" if fault == "kubelet" else list(SERVER_PORTS)[int(choice * len(SERVER_PORTS))]
                cluster.restart_process(name, downtime_seconds)
        time.sleep(0.5)
    print(f"{len(passed)} pods passed, with {len(fault_indices)} faults")


def wait_for_victim(cluster: Cluster, pod: str, is_running: bool) -> None:
    """Waits until the program of `pod` holds its GPU, or only until it is scheduled."""
    if is_running:
        wait_until(f"the program of {pod}", lambda: "ready" in cluster.read_log(pod))
    else:
        cluster.wait_for_event(pod, "Successfully assigned")


def check_no_overcommit(minimum_lease_count: int) -> None:
    """Replays the servers' usage records."""
    lines = [line for path in CONFIG.parent.glob("state/*/usage/*.log") for line in path.read_text().splitlines()]
    records = [json.loads(line) for line in lines if line]
    assert len({record["id"] for record in records}) >= minimum_lease_count
    for record in records:
        instant = record["start"] + TIME_TOLERANCE_MILLIS
        concurrent = {
            other["id"]: other["memory"]
            for other in records
            if other["device"] == record["device"] and other["start"] <= instant < other["end"]
        }
        assert sum(concurrent.values()) <= GPU_BYTES, f"{record['device']} was overcommitted by {concurrent}"


def main() -> None:
    pod_count, seed = map(int, sys.argv[1:])
    cluster, start = Cluster(), time.monotonic()
    install_chart(cluster)

    def check_random_faults(cluster: Cluster) -> None:
        check_faults(cluster, pod_count, random.Random(seed))

    checks = [
        check_device_kinds,
        check_guide_example,
        check_every_gpu_is_used,
        check_isolation,
        check_drain,
        check_gpu_fault,
        check_gpu_taken_before_scheduling,
        check_gpu_taken_after_scheduling,
        check_random_faults,
        check_quota,
        check_mig,
    ]
    for check in checks:
        print(f"[{time.monotonic() - start:.0f} s] {check.__name__}", flush=True)
        check(cluster)
        cluster.delete_pods()
    check_no_overcommit(pod_count)
    run_command("helm uninstall outboard --namespace outboard")
    wait_until("the deletion of the slices", lambda: not cluster.list_items(f"{RESOURCES}/resourceslices"))
    print(f"[{time.monotonic() - start:.0f} s] All passed: no lease is left, and no GPU was granted twice.")


if __name__ == "__main__":
    main()
