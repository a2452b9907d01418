"""A launch and 1 GB on real Kubernetes, beside kubectl: `python -m benchmarks.kubernetes`."""

from __future__ import annotations

import json
import os
import random
import shutil
import time
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

from benchmarks.timing import Bench, Sample, middle, verdict
from sky_ext.provision.kubernetes.offers import DEFAULT_IMAGE
from tests.fakes import network
from tests.fakes.laptop import Laptop
from tests.fakes.sites import KubernetesSite

LAUNCHES, TRANSFERS = 15, 5
GIGABYTE = 1 << 30
# Both sides ask for the same pod: one GPU, on either node.
BARE_POD = {
    "spec": {
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "containers": [{"name": "bare", "resources": {"limits": {"nvidia.com/gpu": 1}}}],
    }
}


def bare_launch(on: Bench) -> Sample:
    """Time the least that runs a command in a new pod."""
    pod = f"--image={DEFAULT_IMAGE} --override-type=strategic --overrides='{json.dumps(BARE_POD)}'"
    script = (
        f"kubectl run bare {pod} --command -- sleep 3600 >/dev/null && "
        "kubectl wait --for=condition=Ready pod/bare >/dev/null && kubectl exec bare -- echo hello"
    )
    return on.run("-c", script, program="sh")


def launches(on: Bench) -> None:
    samples = defaultdict(list)
    for number in range(LAUNCHES + 1):  # The first pulls the image, and compiles bytecode.
        # The kubelet looks at its containers once a second, so neither side may keep in step.
        time.sleep(random.random())
        taken = {"bare": bare_launch(on)}
        on.run("delete", "pod", "bare", program="kubectl")
        time.sleep(random.random())
        taken["launch"] = on.run("launch", "task.yaml", "-c", "bench", "-y")
        taken["exec"] = on.run("exec", "bench", "echo hello")
        taken["status --refresh"] = on.run("status", "--refresh")
        taken["down"] = on.run("down", "-y", "bench")
        for name, sample in taken.items() if number else ():
            samples[name].append(sample)
    bare, launch = (middle(samples[name], "to_first_output") for name in ("bare", "launch"))
    print(f"Medians of {LAUNCHES}. A bare `kubectl run`, `wait` and `exec`: {bare:.2f} s")
    print(f"launch: {launch:.2f} s, {launch / bare:.2f} times that  {verdict(launch / bare, 2)}")
    print(f"exec: {middle(samples['exec'], 'to_first_output'):.2f} s")
    for name in ("status --refresh", "down"):
        print(f"{name}: {middle(samples[name]):.2f} s")


def transfers(on: Bench, laptop: Laptop, site: KubernetesSite) -> None:
    (folder := laptop.home / "data").mkdir()
    with (folder / "weights").open("wb") as file:
        file.writelines(os.urandom(GIGABYTE // 64) for _ in range(64))
    samples, back = defaultdict(list), laptop.home / "back"
    for _ in range(TRANSFERS):
        on.run("launch", "task.yaml", "-c", "bench", "-y")
        pod = site.pods()[0]["metadata"]["name"]
        theirs = f"{pod}:/.sky-ext-pod/copy"
        samples["up", "kubectl cp"].append(on.run("cp", folder, theirs, program="kubectl"))
        samples["down", "kubectl cp"].append(on.run("cp", theirs, back, program="kubectl"))
        on.run("exec", "bench", "rm -r /.sky-ext-pod/copy")
        shutil.rmtree(back)
        samples["up", "sky-ext"].append(on.run("exec", "bench", "--workdir", folder, "true"))
        samples["down", "sky-ext"].append(on.run("download", "bench", "weights", back))
        assert (
            sum(each.stat().st_size for each in [back, *back.rglob("*")] if each.is_file())
            >= GIGABYTE
        )
        shutil.rmtree(back) if back.is_dir() else back.unlink()
        on.run("down", "-y", "bench")
    for way in ("up", "down"):
        ours, copy = (middle(samples[way, name]) for name in ("sky-ext", "kubectl cp"))
        judged = verdict(ours / copy, 1)
        print(
            f"1 GB {way}, medians of {TRANSFERS}: {ours:.1f} s; `kubectl cp` {copy:.1f} s  {judged}"
        )


if __name__ == "__main__":
    with network.inside(), KubernetesSite() as site, closing(Laptop([])) as laptop:
        site.introduce(laptop)
        resources = {"infra": site.infra, "accelerators": "H100"}
        task = {"resources": resources, "workdir": ".", "run": "echo hello"}
        (laptop.cwd / "task.yaml").write_text(json.dumps(task))
        bench = Bench(SimpleNamespace(calls=[]), laptop)
        launches(bench)
        transfers(bench, laptop, site)
