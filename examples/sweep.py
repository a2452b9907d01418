"""A hyperparameter sweep: a trial for each learning rate, on at most two machines.

python examples/sweep.py            # on this machine, for free
python examples/sweep.py runpod L4  # on rented GPUs

If this script is killed, the sweep goes on, and `sky-ext jobs queue` shows it.
"""

import sys

import sky_ext

RATES = (0.01, 0.1, 0.4)
TRAIN = """
python3 - >metrics.jsonl <<'END'
import json, os
weight, rate = 0.0, float(os.environ["RATE"])
for step in range(10):
    weight -= rate * 2 * (weight - 3)
    print(json.dumps({"step": step, "loss": (weight - 3) ** 2}))
END
"""


def sweep(infra: str = "local", gpus: str | None = None) -> list[sky_ext.jobs.ManagedJob]:
    resources = {"infra": infra, "accelerators": gpus, "max_cost": 1}
    keys = {"run": TRAIN, "resources": resources, "metrics": "metrics.jsonl"}
    task = sky_ext.Task.from_dict(keys)
    return sky_ext.jobs.launch(task, "rates", sweep={"RATE": RATES}, max_parallel=2)


if __name__ == "__main__":
    trials = sweep(*sys.argv[1:])
    for trial in trials:
        print(f"rate {trial.params['RATE']}: {trial.status}, loss {trial.metrics.get('loss')}")
    if not (best := sky_ext.jobs.best(trials, "loss")):
        sys.exit("No trial has succeeded.")
    print(f"best rate: {best.params['RATE']}")
