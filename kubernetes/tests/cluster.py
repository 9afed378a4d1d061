"""The cluster of start-cluster.sh: its API, its kubelet, and two GPU servers with two simulated GPUs each."""

import json
import os
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

DIRECTORY = Path("/run/check")
ADDRESS = "198.51.100.1"
CONFIG = DIRECTORY / "outboard/cluster.toml"
KEYS = DIRECTORY / "outboard/keys"
SERVER_PORTS = {"gpu0": 7470, "gpu1": 7480}
GPU_BYTES = 80 << 30
TIMEOUT_SECONDS = 300
NAMESPACE = "research"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
RESOURCES = "/apis/resource.k8s.io/v1"


def wait_until(description: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.5)


def run_command(command: str, input_text: str = "") -> str:
    return subprocess.run(command.split(), input=input_text, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_outboard(arguments: str) -> str:
    return run_command(f"outboard {arguments} --config {CONFIG}")


def list_leases() -> Any:
    return json.loads(run_outboard("gpu leases --json"))


class Cluster:
    def __init__(self) -> None:
        self.tls = ssl.create_default_context(cafile=DIRECTORY / "pki/apiserver.crt")
        self.token = (DIRECTORY / "tokens.csv").read_text().split(",")[0]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        run_command(f"outboard init {CONFIG.parent}")
        nodes = [
            f"[[node]]\nname = '{name}'\nrole = 'gpu-server'\naddress = '{ADDRESS}'\n"
            f"gpu_port = {port}\ncontrol_port = {port + 1}\n"
            for name, port in SERVER_PORTS.items()
        ]
        CONFIG.write_text("[cluster]\nname = 'check'\n" + "".join(nodes))
        for name in SERVER_PORTS:
            run_outboard(f"key node {name}")
        run_outboard(f"key tenant {NAMESPACE}")
        for name in ["kubelet", *SERVER_PORTS]:
            self.restart_process(name)

    def restart_process(self, name: str, downtime_seconds: float = 0) -> None:
        """Kills the kubelet or a GPU server if it runs, and starts it."""
        if name in self.processes:
            self.processes[name].kill()
            self.processes[name].wait()
            time.sleep(downtime_seconds)
        environment = dict(os.environ)
        if name == "kubelet":
            command = (
                f"kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip {ADDRESS} --volume-plugin-dir flex"
            )
        else:
            command = f"gpu-serverd --config {CONFIG} --node {name}"
            environment.update(LD_LIBRARY_PATH=f"{DIRECTORY}/sim", OUTBOARD_SIM_GPUS="2", OUTBOARD_SIM_MACHINE=name)
        with (DIRECTORY / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(command.split(), cwd=DIRECTORY, env=environment, stderr=log)

    def send_request(self, method: str, path: str, body: object = None) -> Any:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"https://{ADDRESS}{path}", data, headers, method=method)
        with urllib.request.urlopen(request, context=self.tls) as response:
            return json.load(response)

    def list_items(self, path: str) -> Any:
        return self.send_request("GET", path)["items"]

    def list_devices(self) -> list[Any]:
        """Omits the padding of each slice."""
        slices = self.list_items(f"{RESOURCES}/resourceslices")
        return [device for item in slices for device in item["spec"].get("devices", []) if "attributes" in device]

    def list_events(self, pod: str) -> Any:
        return self.list_items(f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=involvedObject.name={pod}")

    def wait_for_event(self, pod: str, text: str) -> None:
        wait_until(f"{text!r} on {pod}", lambda: any(text in event["message"] for event in self.list_events(pod)))

    def list_phases(self) -> dict[str, str]:
        return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in self.list_items(PODS)}

    def create_template(self, name: str, request: dict[str, object]) -> None:
        spec = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}}
        path = f"{RESOURCES}/namespaces/{NAMESPACE}/resourceclaimtemplates"
        self.send_request("POST", path, {"metadata": {"name": name}, "spec": spec})

    def create_pod(self, name: str, template: str, script: str = "demo", **overrides: object) -> None:
        container = {
            "name": "main",
            "image": "localhost/pod:0.1.0",
            "imagePullPolicy": "Never",
            "command": ["sh", "-c", script],
            "resources": {"claims": [{"name": "gpu"}]},
        }
        spec = {
            "containers": [container],
            "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template}],
            "restartPolicy": "Never",
            "securityContext": {"runAsUser": 1000},
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
        }
        self.send_request("POST", PODS, {"metadata": {"name": name}, "spec": spec | overrides})

    def read_log(self, pod: str) -> str:
        """Each line starts with a timestamp."""
        return "".join(path.read_text() for path in Path("/var/log/pods").glob(f"{NAMESPACE}_{pod}_*/main/*.log"))

    def wait_for_exit(self, pod: str) -> str:
        """Returns the log of `pod`."""
        wait_until(f"the exit of {pod}", lambda: self.list_phases()[pod] in ("Succeeded", "Failed"))
        return self.read_log(pod)

    def delete_pods(self) -> None:
        self.send_request("DELETE", PODS)
        wait_until("the deletion of the pods", lambda: not self.list_phases())
        wait_until("the release of every lease", lambda: not list_leases())
