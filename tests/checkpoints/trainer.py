"""A managed job whose checkpoints a test writes by hand, and that tells what it found."""

import json

from tests.fakes.waiting import eventually
from tests.support.jobs import WAIT

LIST = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; md5sum * */* 2>/dev/null; :"
RUN = f'echo "found [$(cd ckpt 2>/dev/null && cat step)]"; echo began; {WAIT}'


class Trainer:
    def __init__(self, jobs, cloud, task_file):
        self.jobs, self.cloud, self._task_file = jobs, cloud, task_file
        self.begun = 0
        cloud.boot_delay = 0

    def launch(self, *flags, run=RUN, resources=(), checkpoints="ckpt", **keys):
        shape = self.cloud.two_nodes if keys.get("num_nodes") else self.cloud.one_node
        resources = {**shape, **dict(resources)}
        task = self._task_file(resources=resources, run=run, checkpoints=checkpoints, **keys)
        self.plan = self.jobs.launch("-d", task, *flags).stderr
        return self.next_run(keys.get("num_nodes", 1))

    def next_run(self, num_nodes=1):
        """Return the head on which the job's next run has begun."""
        self.begun += num_nodes
        self.jobs.until_logged("began", self.begun)
        return next(node for node in self.cloud.nodes if node.machine.running)

    def write(self, node, script):
        return node.machine.run(f"{HOME}; mkdir -p ckpt; cd ckpt; {script}")

    def until_on_node(self, node, name):
        """Return once the head has this record of the job's saves."""
        found = f"ls /root/.sky_ext/checkpoints/*/{name} /home/*/.sky_ext/checkpoints/*/{name}"
        eventually(lambda: node.machine.run(f"{found} 2>/dev/null", check=False))

    def listing(self, node):
        return self.write(node, LIST)

    def saved(self):
        return self.jobs.row()["checkpoint"]["saved"]

    def save(self, node, script):
        """Change the folder, and return once that is safe."""
        before = self.saved()
        self.write(node, script)
        eventually(lambda: self.saved() != before, 60, self.jobs.story)

    def stored(self):
        """Return the records of the saves on this computer."""
        files = (self.jobs.cli.state / "checkpoints").glob("*/*.json")
        return [json.loads(file.read_text()) for file in sorted(files)]


HOME = "cd /root/sky_workdir 2>/dev/null || cd /home/*/sky_workdir"
