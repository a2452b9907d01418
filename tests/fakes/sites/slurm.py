"""A cluster with Debian's Slurm: a login node, and compute nodes that run no sshd."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tests.fakes.sites import cgroups
from tests.fakes.sites.host import H100, OTHER_USER, USER
from tests.fakes.sites.site import Site
from tests.fakes.waiting import eventually

GPUS = replace(H100, count=4)
CPUS, MEMORY_MB = 8, 16000
FREEZER = Path("/sys/fs/cgroup/freezer")
CALLS = "/var/log/slurm-calls"
COUNTED = ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")

SETTINGS = {
    "SlurmctldHost": "login",
    "SlurmUser": "slurm",
    "StateSaveLocation": "/var/lib/slurm/slurmctld",
    "SlurmdSpoolDir": "/var/lib/slurm/slurmd",
    "SlurmctldPidFile": "/run/slurmctld.pid",
    "SlurmdPidFile": "/run/slurmd.pid",
    "SlurmctldLogFile": "/var/log/slurm/daemon.log",
    "SlurmdLogFile": "/var/log/slurm/daemon.log",
    "SlurmdParameters": "config_overrides",  # A node claims more processors than there are.
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_Core_Memory",
    "DefMemPerCPU": 500,
    "GresTypes": "gpu",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "TaskPlugin": "task/none",
    "JobAcctGatherType": "jobacct_gather/none",
    "MpiDefault": "none",
    "MailProg": "/bin/true",
    "ReturnToService": 2,
    "KillWait": 5,
    "MinJobAge": 60,
}
PARTITIONS = {
    "gpu": "Default=YES MaxTime=2:00:00 DefaultTime=30 PriorityTier=10 PreemptMode=OFF",
    "scavenge": "MaxTime=1-0 PriorityTier=1 GraceTime=10",
    "short": "MaxTime=1 PriorityTier=10 PreemptMode=OFF",
}
ACCOUNTING = {
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStorageHost": "login",
    "AccountingStorageEnforce": "associations,limits,qos",
    "AccountingStorageTRES": "gres/gpu",
}
ACCOUNT = "physics"
DATABASE = """install -d -o mysql /run/mysqld
setsid mariadbd --no-defaults --user=mysql --datadir=/var/lib/mysql --skip-networking \\
  --skip-grant-tables --innodb-buffer-pool-size=32M --innodb-log-file-size=8M \\
  --innodb-use-native-aio=0 >/var/log/mariadb 2>&1 &
until mariadb-admin status >/dev/null 2>&1; do kill -0 $!; sleep 0.1; done
install -m 600 -o slurm /dev/null /etc/slurm/slurmdbd.conf
printf '%s\\n' DbdHost=login SlurmUser=slurm StorageType=accounting_storage/mysql \\
  LogFile=/var/log/slurm/database.log PidFile=/run/slurmdbd.pid >/etc/slurm/slurmdbd.conf
slurmdbd
"""
MUNGE = """install -d -o munge -g munge /run/munge
setpriv --reuid munge --regid munge --clear-groups munged
"""
# slurmd sees only the cgroup that was made for its node, as if that were the whole hierarchy.
SLURMD_IN_CGROUP = f"""echo $$ >/run/freezer/cgroup.procs
unshare --cgroup sh -ec 'mkdir {FREEZER}; mount -t cgroup -o freezer freezer {FREEZER}; slurmd'
"""


class Job(NamedTuple):
    id: str
    state: str
    partition: str
    nodes: str
    reason: str
    name: str


def trackers():
    """The kinds of process tracking that can run here. `cgroup` needs the freezer of cgroup v1."""
    return ["linuxproc", "cgroup"] if os.access(FREEZER / "tasks", os.W_OK) else ["linuxproc"]


class SlurmSite(Site):
    provisioner, group = "slurm", "clusters"

    def __init__(
        self,
        *kinds,
        tracker="linuxproc",
        nodes=2,
        conf=(),
        partitions=(),
        accounting=False,
        **options,
    ):
        """`conf` and `partitions` add to the usual ones, or replace them by name.

        With `accounting`, the site enforces what `manage` sets, and both users are in `ACCOUNT`.
        """
        super().__init__("shared_home", *kinds, root="slurm", **options)
        assert tracker in trackers(), f"This machine can run only {trackers()}."
        self.tracker = tracker
        self.nodes = []
        self._count = nodes
        self._accounting = accounting
        self._settings = SETTINGS | (ACCOUNTING if accounting else {}) | dict(conf)
        self._partitions = PARTITIONS | dict(partitions)

    @property
    def entry(self):
        return {"host": self.login.alias}

    def admin(self, script, check=True):
        """Run Slurm's commands as root on the login node. They are not counted."""
        return self.login.run(f"PATH=/usr/bin:/usr/sbin; {script}", check)

    def manage(self, *commands):
        """Change accounts, QOS and their limits, with these commands for `sacctmgr`."""
        self.admin(" && ".join(f"sacctmgr -i {command}" for command in commands))

    def jobs(self, user=USER, ended=False):
        """That user's jobs, oldest first. Slurm remembers those that have ended for a minute."""
        states = "-t all" if ended else ""
        listing = self.admin(f"squeue -h -S i -u {user} {states} -o '%i|%T|%P|%N|%r|%j'")
        return [Job(*line.split("|", 5)) for line in listing.splitlines()]

    def state(self, job_id):
        return self.admin(f"squeue -h -t all -j {job_id} -o %T", check=False).strip()

    def submit(self, *flags, script="sleep infinity", user=OTHER_USER, wait=True):
        """Submit a batch job and return its id, by default once it has started."""
        words = ["/usr/bin/sbatch", "--parsable", "-o/dev/null", *flags, "--wrap", script]
        job_id = self.login.as_user(shlex.join(words), user).strip()
        if wait:
            waiting = ("PENDING", "CONFIGURING")
            eventually(lambda: self.state(job_id) not in waiting, 120, self.log)
        return job_id

    def hold(self, gpus, node="n1"):
        """Have the other user take a node's first free GPUs."""
        return self.submit(f"--gres=gpu:{gpus}", f"--nodelist={node}")

    def fill(self, wait=True):
        """Have the other user take every node whole, so that all other jobs queue."""
        whole = [f"--nodes={self._count}", "--exclusive", f"--gres=gpu:{GPUS.count}"]
        return self.submit(*whole, wait=wait)

    def preempt(self):
        """Push every job out of `scavenge`. The job that does so stays until it is cancelled."""
        return self.fill(wait=False)

    def cancel(self, job_id):
        self.admin(f"scancel {job_id}")
        eventually(lambda: self.state(job_id) not in ("RUNNING", "COMPLETING"), explain=self.log)

    def calls(self, *programs):
        """The command lines of Slurm's programs, or of these, that were run on any host."""
        logs = [host.path(CALLS).read_text() for host in (self.login, *self.nodes) if host.running]
        lines = "".join(logs).splitlines()
        return [line for line in lines if line.partition(" ")[0] in (programs or COUNTED)]

    def log(self):
        """The end of each daemon's log, to explain a failure."""
        running = [host for host in (self.login, *self.nodes) if host.running]
        tail = "hostname; tail -n 25 /var/log/slurm/daemon.log"
        return "\n".join(host.run(tail, check=False) for host in running)

    def _start(self):
        super()._start()
        idle = "sinfo -h -N -t idle -o %N | sort -u"
        eventually(lambda: len(self.admin(idle).split()) == self._count, explain=self.log)

    def _build(self):
        self.login = self._add_entrance("login", f"{self.name}-login", hidden=True)
        self.login.daemons += MUNGE
        if self._accounting:
            self._add_accounting()
        self.login.daemons += f"slurmctld\n{self._await_port(6817)}"
        for number in range(1, self._count + 1):
            self.nodes.append(self._add_node(f"n{number}"))
        for host in (self.login, *self.nodes):
            host.files = self._files() | host.files
            host.first_boot += f"install -m 666 /dev/null {CALLS}\n"

    def _add_accounting(self):
        self.login.root = "accounting"
        self.login.daemons += f"""{DATABASE}{self._await_port(6819)}
            /usr/bin/sacctmgr -i add cluster {self.name}
            /usr/bin/sacctmgr -i add account {ACCOUNT}
            /usr/bin/sacctmgr -i add user {USER},{OTHER_USER} account={ACCOUNT}
            """

    def _add_node(self, name):
        mounts = {}
        if self.tracker == "cgroup":
            cgroup = cgroups.child(FREEZER, "freezer", f"{self._number}-{name}")
            mounts["/run/freezer"] = self._exit.enter_context(cgroup)
        options = {"gpus": GPUS, "cpus": CPUS, "memory_gb": 16} | self._host_options
        node = self._add_host(name, self.kinds, hidden=True, **options)
        node.mounts |= mounts
        for cgroup in mounts.values():  # This runs before the node is killed.
            self._exit.callback(cgroups.thaw, cgroup.path)
        node.daemons += f"""{MUNGE}
            for index in $(seq 0 {GPUS.count - 1}); do mknod -m 666 /dev/nvidia$index c 1 3; done
            mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
            {SLURMD_IN_CGROUP if mounts else "slurmd"}
            """
        return node

    def _await_port(self, port):
        """A node that finds no controller as it starts is slow to try again."""
        return f"until ss -Hltn 'sport = {port}' | grep -q .; do sleep 0.02; done\n"

    def _files(self):
        nodes = f"n[1-{self._count}]"
        settings = {"ClusterName": self.name, "ProctrackType": f"proctrack/{self.tracker}"}
        lines = [f"{key}={value}" for key, value in (settings | self._settings).items()]
        lines.append(
            f"NodeName={nodes} CPUs={CPUS} RealMemory={MEMORY_MB} Gres=gpu:h100:{GPUS.count}"
        )
        lines += [f"PartitionName={k} Nodes={nodes} {v}" for k, v in self._partitions.items()]
        devices = f"/dev/nvidia[0-{GPUS.count - 1}]"
        return {
            "/etc/slurm/slurm.conf": "\n".join([*lines, ""]),
            "/etc/slurm/gres.conf": f"NodeName={nodes} Name=gpu Type=h100 File={devices}\n",
            "/etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            **{f"/usr/local/bin/{program}": _counted(program) for program in COUNTED},
        }


def _counted(program):
    return f'#!/bin/sh\nprintf "%s\\n" "{program} $*" >>{CALLS}\nexec /usr/bin/{program} "$@"\n'
