"""Each cloud against RunPod, and four against one: `python -m benchmarks.clouds`."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import ExitStack, closing

from benchmarks.timing import Bench, Sample, bench, middle, verdict
from tests.fakes.laptop import Laptop

CLOUDS = ("runpod", "vast", "azure", "nebius")
RUNS = 5
ASKING_ALL = ("status --refresh", "launch --dryrun --gpus H100 true")


def launch(on: Bench) -> Sample:
    task = {"resources": on.cloud.one_node, "workdir": ".", "run": "echo hello"}
    (on.laptop.cwd / "task.yaml").write_text(json.dumps(task))
    return on.run("launch", "task.yaml", "-c", on.cloud.name, "-y")


def each_cloud(alone: dict[str, Bench]) -> None:
    """The clouds take turns, so that a busy moment is held against none of them."""
    samples = defaultdict(list)
    for _ in range(RUNS):
        for name, on in alone.items():
            samples["launch", name].append(launch(on))
            samples["down", name].append(on.run("down", "-y", name))
    print(f"Medians of {RUNS}.  seconds  x RunPod  processor  API calls  peak MB")
    for verb, clock in (("launch", "to_first_output"), ("down", "seconds")):
        for name in alone:
            runs = samples[verb, name]
            ratio = middle(runs, clock) / middle(samples[verb, "runpod"], clock)
            print(
                f"{verb:7}{name:7}{middle(runs, clock):8.2f}{ratio:10.2f}"
                f"{middle(runs, 'processor'):11.2f}{middle(runs, 'api_calls'):11.0f}"
                f"{middle(runs, 'peak_mb'):9.0f}  {verdict(ratio, 2) if verb == 'launch' else ''}"
            )


def all_clouds(alone: dict[str, Bench], four: Bench) -> None:
    """Each home has a cluster on every cloud that it has credentials for."""
    for on in alone.values():
        launch(on)
        launch(Bench(on.cloud, four.laptop))
    for command in ASKING_ALL:
        samples = defaultdict(list)
        for _ in range(RUNS):
            for name, on in {**alone, "four": four}.items():
                samples[name].append(on.run(*command.split()))
        slowest = max(alone, key=lambda name: middle(samples[name]))
        took, peak = middle(samples["four"]), middle(samples["four"], "peak_mb")
        ratio = took / middle(samples[slowest])
        print(
            f"Four clouds, {command}: {took:.2f} s, {ratio:.2f} times {slowest} alone, "
            f"{verdict(ratio, 2)}; {peak:.0f} MB, {verdict(peak, 120)}"
        )


if __name__ == "__main__":
    with bench(*CLOUDS) as together, ExitStack() as stack:
        apart = {
            cloud.name: Bench(cloud, stack.enter_context(closing(Laptop([cloud]))))
            for cloud in together.laptop.clouds
        }
        each_cloud(apart)
        all_clouds(apart, together)
