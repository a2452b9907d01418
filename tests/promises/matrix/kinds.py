"""The kinds of work: how a user submits each, follows it, cancels it and ends its bill."""

from dataclasses import dataclass

from tests.fakes.command import Result, Running

IDLE = {"idle_minutes": "2s"}


@dataclass(eq=False)
class Submission:
    """One command's jobs, by the names that they give the witness."""

    jobs: list[str]
    command: Running
    attached: bool
    cluster: str | None = None
    number: int = 1  # of its first job
    result: Result | None = None  # of the command that followed it to its end


def without(task, *keys):
    return {key: value for key, value in task.items() if key not in keys}


class Kind:
    name: str
    jobs_each = 1  # in one submission
    num_nodes = 1
    left_behind = ()  # These are checkpoints that were still on a machine which `close` deleted.
    recovers = False  # whether a job that was lost runs again

    def __init__(self, scene):
        self.scene = scene
        self.submissions = []

    def next_jobs(self):
        first = len(self.submissions) * self.jobs_each
        return [f"job{letter}" for letter in "ABCDEFGH"[first : first + self.jobs_each]]

    def submit(self, attached=True):
        jobs = self.next_jobs()
        arguments, facts = self.arguments(jobs)
        command = self.scene.cli.start(*arguments, *["-d"] * (not attached))
        self.submissions.append(Submission(jobs, command, attached, **facts))
        return self.submissions[-1]

    def follow(self, submission):
        """Wait for its end as a user does, which gives its exit code."""
        submission.result = self.scene.finish(submission.command)
        if not submission.attached and submission.result.exit_code == 0:
            submission.result = self.scene.run(*self.logs(submission))

    def arguments(self, jobs):
        """Prepare what the jobs need. Return the command, and the facts for its `Submission`."""
        raise NotImplementedError

    def logs(self, submission):
        raise NotImplementedError

    def cancel(self, submission):
        """Cancel its last job."""
        raise NotImplementedError

    def rows(self, submission):
        """Return the queue's row for each of its jobs that the queue lists."""
        raise NotImplementedError

    def folder(self, job):
        """Return the folder of the destination that the manual sets aside for this job."""

    def pipelines(self):
        """Return the sets of jobs that are the tasks of one managed job."""
        return []

    def leave_alone(self):
        """Set a short idle limit, where the task could not bring one."""

    def close(self):
        """Do what the user must do to end the bill."""


class OnCluster(Kind):
    def logs(self, submission):
        return "logs", submission.cluster, submission.number

    def cancel(self, submission):
        self.scene.run("cancel", submission.cluster, submission.number, check=True)

    def rows(self, submission):
        listing = self.scene.cli.run("queue", submission.cluster, "-o", "json", check=False)
        rows = listing.json if listing.stdout else []
        own = [row for row in rows if row["id"] == submission.number]
        return dict(zip(submission.jobs, own, strict=False))


class Launch(OnCluster):
    name = "launch"

    def arguments(self, jobs):
        cluster = f"train{len(self.submissions) + 1}"
        task = self.scene.task(jobs[0])
        task["resources"]["autostop"] = IDLE
        command = ("launch", "-y", "--down", "-c", cluster, *self.scene.write(task))
        return command, {"cluster": cluster}


class Exec(OnCluster):
    name = "exec"

    def arguments(self, jobs):
        task = self.scene.task(jobs[0])
        if not self.submissions:
            # With a limit, the controller follows even a job whose results go to a bucket.
            cluster = without(task, "run", "results")
            cluster["resources"] = task["resources"] | {"autostop": self.idle_limit("30m")}
            self.scene.run(
                "launch", "-y", "-d", "-c", "dev", *self.scene.write(cluster), check=True
            )
        job = without(task, "setup", "file_mounts", "resources")
        number = len(self.submissions) + 2  # the setup was job 1
        command = ("exec", "dev", "--isolated", *self.scene.write(job))
        return command, {"cluster": "dev", "number": number}

    def idle_limit(self, idle):
        return idle if self.scene.can_stop else {"idle_minutes": idle, "down": True}

    def leave_alone(self):
        down = ["--down"] * (not self.scene.can_stop)
        self.scene.run("autostop", "dev", "-i", IDLE["idle_minutes"], *down, check=True)

    def close(self):
        if self.scene.run("down", "-y", "dev").exit_code and self.scene.billing():
            self.scene.run("autostop", "dev", "-i", IDLE["idle_minutes"], "--down")


class Managed(Kind):
    name = "managed"
    recovers = True

    def arguments(self, jobs):
        return self.launch(*self.scene.write(self.scene.task(jobs[0])))

    def launch(self, *arguments):
        return ("jobs", "launch", "-y", *arguments), {"number": len(self.submissions) + 1}

    def logs(self, submission):
        return "jobs", "logs", submission.number

    def cancel(self, submission):
        self.scene.run("jobs", "cancel", self.ids(submission)[submission.jobs[-1]])

    def ids(self, submission):
        return {submission.jobs[-1]: submission.number}

    def rows(self, submission):
        rows = {row["id"]: row for row in self.scene.cli.run("jobs", "queue", "-o", "json").json}
        return {job: rows[id] for job, id in self.ids(submission).items() if id in rows}


class Trial(Managed):
    name = "trial"
    jobs_each = 2

    def arguments(self, jobs):
        task = self.scene.task(jobs[-1])
        sweep = ("--sweep", f"JOB={','.join(jobs)}", "--max-parallel", 1)
        name = ("-n", f"sweep{len(self.submissions) + 1}")
        command, _ = self.launch(*self.scene.write(task), *sweep, *name)
        return command, {"number": len(self.submissions) * self.jobs_each + 1}

    def logs(self, submission):
        return "jobs", "logs", f"sweep{self.submissions.index(submission) + 1}"

    def ids(self, submission):
        return {job: submission.number + place for place, job in enumerate(submission.jobs)}

    def folder(self, job):
        ids = {name: id for each in self.submissions for name, id in self.ids(each).items()}
        return f"job-{ids[job]}"


class PoolJob(Managed):
    name = "pool"

    def arguments(self, jobs):
        task = self.scene.task(jobs[0])
        if not self.submissions:
            pool = without(task, "name", "run", "results") | {"pool": {"workers": 1}}
            apply = ("jobs", "pool", "apply", "-y", "-p", "gpus")
            self.scene.run(*apply, *self.scene.write(pool), check=True)
        job = without(task, "setup", "file_mounts", "resources", "workdir")
        return self.launch("--pool", "gpus", *self.scene.write(job))

    def close(self):
        self.scene.run("jobs", "pool", "down", "-y", "gpus")


class Stage(Managed):
    name = "stage"
    jobs_each = 2

    def arguments(self, jobs):
        stages = [self.scene.task(job) | {"name": job.lower()} for job in jobs]
        return self.launch(*self.scene.write({"name": "pipeline"}, *stages))

    def pipelines(self):
        return [set(each.jobs) for each in self.submissions]


KINDS = [Launch, Exec, Managed, Trial, PoolJob, Stage]
