"""A hyperparameter sweep: one cluster per learning rate, each deleted whatever happens.

python examples/sweep.py            # on this machine, for free
python examples/sweep.py runpod L4  # on rented GPUs
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import sky_ext
from sky_ext import errors, events

RATES = (0.01, 0.1, 0.4)
TRAIN = """
python3 - <<'END'
import os
weight, rate = 0.0, float(os.environ["RATE"])
for _ in range(10):
    weight -= rate * 2 * (weight - 3)
print((weight - 3) ** 2)
END
"""


def trial(rate: float, infra: str = "local", gpus: str | None = None) -> float:
    name, output = f"sweep-{rate}", bytearray()

    def collect(event: events.Event) -> None:
        if isinstance(event, events.Output):
            output.extend(event.data)

    # If this script is killed, the nodes delete themselves.
    autodown = {"idle_minutes": 5, "down": True}
    resources = {"infra": infra, "accelerators": gpus, "autostop": autodown}
    task = sky_ext.Task.from_dict({"run": TRAIN, "envs": {"RATE": rate}, "resources": resources})
    try:
        job = sky_ext.launch(task, name, report=collect).job
    finally:
        with suppress(errors.ClusterNotFound):
            sky_ext.down(name)
    if not job or job.exit_code:
        sys.exit(f"{name} failed:\n{output.decode()}")
    return float(output.split()[-1])


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        losses = list(pool.map(lambda rate: trial(rate, *sys.argv[1:]), RATES))
    for rate, loss in zip(RATES, losses, strict=True):
        print(f"rate {rate}: loss {loss:.3g}")
    print(f"best rate: {RATES[losses.index(min(losses))]}")
