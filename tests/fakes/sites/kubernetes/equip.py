"""Runs on a node before runc creates a container, and adds mounts to the container's bundle.

Like NVIDIA's runtime, it brings nvidia-smi to a container that was granted GPUs. It also lends the
shared folders, and shows the node's size and the container's limits, which no cgroup enforces.
"""

import json
import re
import socket
import sys
from pathlib import Path

UNITS = {"": 1, "m": 1e-3}
UNITS |= {unit: 1000**power for power, unit in enumerate("kMGT", 1)}
UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGT", 1)}


def main(bundle):
    spec = json.loads((bundle / "config.json").read_text())
    facts = {key.rpartition(".")[2]: value for key, value in spec["annotations"].items()}
    if facts["container-type"] != "container":
        return
    limits = find_limits(facts["sandbox-namespace"], facts["sandbox-name"], facts["container-name"])
    lent = json.loads(Path("/etc/site/lent").read_text())
    lent |= {"/proc/meminfo": "/run/meminfo", "/usr/local/bin/nproc": "/usr/local/bin/nproc"}
    lent["/sys/fs/cgroup"] = str(show_limits(limits, bundle / "limits"))
    if count := int(limits.get("nvidia.com/gpu", 0)):
        lent["/usr/bin/nvidia-smi"] = f"/etc/site/nvidia-smi/{count}"
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] not in lent]
    for inside, source in lent.items():
        mount = {"destination": inside, "source": source}
        spec["mounts"].append(mount | {"type": "bind", "options": ["bind", "ro"]})
    (bundle / "config.json").write_text(json.dumps(spec))


def find_limits(namespace, name, container):
    """Ask the kubelet. Importing urllib would take longer than all the rest."""
    with socket.create_connection(("127.0.0.1", 10255)) as kubelet:
        kubelet.sendall(b"GET /pods HTTP/1.0\r\n\r\n")
        pods = json.loads(kubelet.makefile("rb").read().partition(b"\r\n\r\n")[2])["items"]
    for pod in pods or []:
        if (pod["metadata"]["namespace"], pod["metadata"]["name"]) == (namespace, name):
            for each in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
                if each["name"] == container:
                    return each["resources"].get("limits", {})
    return {}


def show_limits(limits, folder):
    cpu = round(amount(limits["cpu"]) * 100_000) if "cpu" in limits else "max"
    memory = round(amount(limits["memory"])) if "memory" in limits else "max"
    folder.mkdir()
    (folder / "cpu.max").write_text(f"{cpu} 100000\n")
    (folder / "memory.max").write_text(f"{memory}\n")
    return folder


def amount(quantity):
    number, unit = re.fullmatch(r"(.*\d)(\D*)", quantity).groups()
    return float(number) * UNITS[unit]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
