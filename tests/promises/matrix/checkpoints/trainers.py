"""Jobs that write a checkpoint whenever the test says so, and tell the witness what they have."""

import itertools
import queue
import random
import time
from dataclasses import dataclass, field

from tests.promises.matrix.witness import Gate, Witness

MARK = b"a checkpoint of "  # Each file of a checkpoint begins with this.
MODEL_BYTES = 1_500_000

# A folder's fingerprint covers its names, kinds, modes, links and contents.
TRAIN = """fingerprint() {{
  [ -n "$(ls -A {folder} 2>/dev/null)" ] || {{ echo nothing; return; }}
  ( cd {folder}; find . -mindepth 1 -printf '%p %y %m %l\\n' -type f -exec md5sum {{}} + ) |
    sort | md5sum | head -c 32
}}
trainer=$(ask found "$JOB" "$SKYPILOT_NODE_RANK" "$(fingerprint)")
while step=$(ask order "$trainer"); [ "$step" != finish ]; do
  [ -n "$step" ] && [ "$step" != fail ] || exit 3
  old=$(readlink {folder}/latest || :); new={folder}/step-$step
  mkdir -p "$new/empty"
  ask model "$trainer" "$step" >"$new/model"
  ask optimizer "$trainer" "$step" >"$new/optimizer"
  chmod 640 "$new/optimizer"; ln -sfn "step-$step" {folder}/latest
  [ -z "$old" ] || rm -r {folder}/"$old"
  ask had "$trainer" "$step" "$(fingerprint)"
done
[ "$SKYPILOT_NODE_RANK" = 0 ] || exit 0
"""


@dataclass(eq=False)
class Checkpoint:
    job: str
    step: int  # No two checkpoints have the same, even of different jobs.
    began: float = field(default_factory=time.time)
    fingerprints: dict[int, str] = field(default_factory=dict)  # These are by rank.
    is_safe: bool = False  # The queue has shown it as saved, or the manual promises that it is.
    half_way: Gate | None = None  # The job waits here between its two files.


@dataclass(eq=False)
class Trainer:
    """One rank of one run."""

    job: str
    rank: int
    found: str  # This is the fingerprint of its folder when it began.
    safe_step: int  # This is the job's newest safe checkpoint at that time, or 0.
    orders: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)
    is_over: bool = False


class TrainerWitness(Witness):
    def __init__(self):
        super().__init__()
        self.trainers, self.checkpoints = [], {}
        self._steps = itertools.count(1)

    def close(self):
        for trainer in self.trainers:
            trainer.orders.put("fail")
        super().close()

    def waiting(self, job):
        return [each for each in self.trainers if each.job == job and not each.is_over]

    def order_checkpoint(self, job, half_way=None):
        checkpoint = Checkpoint(job, next(self._steps), half_way=half_way)
        self.checkpoints[checkpoint.step] = checkpoint
        for trainer in self.waiting(job):
            trainer.orders.put(str(checkpoint.step))
        return checkpoint

    def dismiss(self, job, order=None):
        """Expect no more of a job's present run, which a last order may tell to end."""
        for trainer in self.waiting(job):
            trainer.is_over = True
            if order:
                trainer.orders.put(order)

    def answer(self, address, verb, subject, *words):
        match verb, words:
            case "found", (rank, fingerprint):
                return self._begin(subject, int(rank), fingerprint)
            case "order", _:
                return self.trainers[int(subject)].orders.get().encode()
            case "model", (step,):
                return self._file(self.trainers[int(subject)], step, MODEL_BYTES)
            case "optimizer", (step,):
                if gate := self.checkpoints[int(step)].half_way:
                    gate.reached.set()
                    gate.opened.wait()
                return self._file(self.trainers[int(subject)], step, 4000)
            case "had", (step, fingerprint):
                rank = self.trainers[int(subject)].rank
                self.checkpoints[int(step)].fingerprints[rank] = fingerprint
                return b""
        return super().answer(address, verb, subject, *words)

    def _begin(self, job, rank, fingerprint):
        with self._lock:
            own = [each for each in list(self.checkpoints.values()) if each.job == job]
            safe_step = max((each.step for each in own if each.is_safe), default=0)
            self.trainers.append(Trainer(job, rank, fingerprint, safe_step))
            return b"%d" % (len(self.trainers) - 1)

    def _file(self, trainer, step, size):
        header = f"{trainer.job} at step {step}, rank {trainer.rank}\n"
        body = random.Random(f"{header} {size}").randbytes(size // 2).hex()
        return MARK + (header + body).encode()
