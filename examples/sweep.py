"""A hyperparameter sweep: a trial for each learning rate, on at most two machines.

python examples/sweep.py            # on this machine, for free
python examples/sweep.py runpod L4  # on rented GPUs

If this script is killed, the sweep goes on, and `sky-ext jobs queue` shows it.
"""

import sys
import tempfile
from pathlib import Path

import sky_ext

RATES = (0.01, 0.1, 0.4)
TRAIN = """
python3 - >loss.txt <<'END'
import os
weight, rate = 0.0, float(os.environ["RATE"])
for _ in range(10):
    weight -= rate * 2 * (weight - 3)
print((weight - 3) ** 2)
END
"""


def losses(folder: str, infra: str = "local", gpus: str | None = None) -> dict[str, float]:
    resources = {"infra": infra, "accelerators": gpus, "max_cost": 1}
    keys = {"run": TRAIN, "resources": resources, "results": {"loss.txt": folder}}
    task = sky_ext.Task.from_dict(keys)
    trials = sky_ext.jobs.launch(task, "rates", sweep={"RATE": RATES}, max_parallel=2)
    if failed := [trial for trial in trials if trial.status != "SUCCEEDED"]:
        sys.exit(f"Trial {failed[0].id} failed: {failed[0].details}")
    files = {trial.values["RATE"]: Path(folder, f"job-{trial.id}", "loss.txt") for trial in trials}
    return {rate: float(file.read_text()) for rate, file in files.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = losses(scratch, *sys.argv[1:])
    for rate, loss in found.items():
        print(f"rate {rate}: loss {loss:.3g}")
    print(f"best rate: {min(found, key=found.__getitem__)}")
