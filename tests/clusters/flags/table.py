"""For every flag of every verb, a command that shows its effect, a notice or a refusal.

The steps of a scene run in order, on one laptop with the fake RunPod. A step's keywords name its
flags, each with a pattern that the output must hold. A pattern that starts with "!" must be absent,
and present when the command is first run without that flag.
"""

from typing import NamedTuple


class Step(NamedTuple):
    command: str
    shows: dict[str, str]
    then: str  # a second command, whose output counts too
    code: int | None  # None for a command that is interrupted once it has shown everything


def step(command, then="", code=0, **shows):
    return Step(command, shows, then, code)


SHOW = 'echo "has $A $B ${#S} ${#T} $(cat note)"'
FILES = {
    "show.yaml": f"run: {SHOW}; echo made > out",
    "setup.yaml": f"setup: {SHOW}; echo setup ran\nrun: echo job ran",
    "secret.yaml": f"secrets: [A, B, S, T]\nsetup: {SHOW}\nrun: exit 3",
    "pool.yaml": f"pool: {{workers: 1}}\nsetup: {SHOW}; echo last line",
    "web.yaml": (
        "service: {ports: 8000, min_ready_seconds: 0,\n"
        "  readiness_probe: {path: /, endpoint_probe_interval_seconds: 0.3}}\n"
        f"run: {SHOW}; echo last line; "
        "exec python3 -m http.server -b 127.0.0.1 $SKY_EXT_SERVE_PORT >/dev/null 2>&1"
    ),
    "portless.yaml": "service: {replicas: 1}\nrun: sleep 600",
    "slow.yaml": "pool: {workers: 1}\nsetup: sleep 600",
    "scored.yaml": "metrics: m.csv\nrun: printf 'x\\n%s\\n' $X > m.csv",
    "saving.yaml": "checkpoints: ckpt\nrun: mkdir ckpt; touch ckpt/step; exit 3",
    "trials.csv": "A\n1\n2\n3",
    "b.env": "B=bee",
    "t.env": "T=seventh",
    "code/note": "sent",
}
RETURNS = ""  # without the flag, the command would not end
ASKS = "!nobody to confirm"
VALUES = "--env A=ay --env-file b.env --secret S=fives --secret-file t.env"
SEEN = {"env": "has ay", "env_file": "ay bee", "secret": "bee 5", "secret_file": "5 7"}
HIDDEN = dict.fromkeys(SEEN, r"has \S+ \S+ 5 7")  # as secrets, each of which is needed
SENT, GOT = f"{VALUES} --workdir code", {**SEEN, "workdir": "7 sent"}
CLONED, FETCHED = "--git-url {repo} --git-ref old", {"git_url": "cloned", "git_ref": "cloned first"}
HINTS = "--network-tier best --local-disk nvme --priority 3"
IGNORED = {
    key: f"--{key.replace('_', '-')} is ignored"
    for key in ("network_tier", "local_disk", "priority")
}
LIMITS = "-i 17 --wait-for jobs --down --max-cost 23 --max-duration 5h --gpu-idle 11"
ARMED = {
    "i": "17m idle",
    "wait_for": "logins do not count",
    "down": "goes down",
    "max_cost": r"\$23.00",
    "max_duration": "5h running",
    "gpu_idle": "11m of idle GPUs",
}
ENDS = {"max_cost": r"\$23.00 together", "max_duration": "5 h after"}
L4 = "--infra runpod --gpus L4"


def planned(verb, limit="", fits=0, waits=1):
    """The steps for the flags that choose machines, through a verb that only shows its plan.

    `fits` is the exit code with an offer, and `waits` that for an offer that may yet come.
    """
    return [
        step(
            f"{verb} --infra runpod/US-KS-2 --gpus L4:2 --disk-size 137 --image-id docker:my/own:7 "
            f"--min-cuda 12.1 --disk-tier ultra {HINTS}",
            code=fits,
            infra=r"\* +runpod/US/US-KS-2",
            gpus="L4:2",
            disk_size="137 GB",
            image_id="my/own:7",
            min_cuda="CUDA 12.1 or newer",
            disk_tier="no disk tiers",
            **IGNORED,
        ),
        step(  # an Instant Cluster cannot enforce a limit
            f"{verb} {limit} --cloud runpod --zone US-KS-2 --gpus H100-SXM:8 --num-nodes 2 "
            "--accept-unenforced-limits",
            code=fits,
            zone=r"\* +runpod/US/US-KS-2",
            num_nodes="2 nodes",
            accept_unenforced_limits="!No offer fits",
        ),
        step(
            f"{verb} {L4} --race 2 --race-after 7m -v",
            code=fits,
            race="2 at",
            race_after="7m late",
            v="INSTANCE",
        ),
        step(f"{verb} --cloud vast", code=1, cloud="Vast.ai"),
        step(f"{verb} --cloud runpod --region atlantis", code=1, region="ATLANTIS"),
        step(f"{verb} {L4} --cpus 99+", code=waits, cpus="99 vCPUs"),
        step(f"{verb} {L4} --memory 9999+", code=waits, memory="9999 GB"),
        step(f"{verb} {L4} --max-hourly-cost 0.03", code=waits, max_hourly_cost=r"\$0.03"),
        step(f"{verb} --infra runpod -t no-such", code=1, t="no-such"),
        step(f"{verb} {L4} --use-spot", code=1, use_spot="(?i)spot"),
        step(f"{verb} {L4} --config runpod.no_such=1", code=2, config="no_such"),
    ]


def managed(verb):
    return [
        *planned(verb, "--max-cost 5", waits=0),
        step(
            f"{verb} {L4} -i 17 --down --max-cost 23 --gpu-idle 11 -n mine",
            i="17m idle",
            down="Ignored here: autostop.down",
            max_cost=r"\$23.00",
            gpu_idle="11m of idle GPUs",
            n="Plan for mine",
        ),
        step(f"{verb} {L4} --ports 81", ports="Ports are TCP only"),
    ]


AGAIN = "jobs rerun 1 --dryrun"
RERUNS = [
    step(f"jobs launch false {L4} --num-jobs 2 --max-parallel 1 -y", code=1),
    step(
        f"{AGAIN} --infra runpod/US-KS-2 --gpus L4:2 --disk-size 137 --image-id docker:my/own:7 "
        "--min-cuda 12.1 --disk-tier ultra --ports 81 --max-parallel 3 --trial-gpus 1 -v",
        infra="US-KS-2",
        gpus="L4:1 -> L4:2",
        disk_size="137 GB",
        image_id="my/own:7",
        min_cuda="CUDA 12.1 or newer",
        disk_tier="no disk tiers",
        ports="Ports are TCP only",
        max_parallel="max_parallel: 1 -> 3",
        trial_gpus="trial_gpus: unset -> 1",
        v="INSTANCE",
        dryrun=ASKS,
    ),
    step(
        f"{AGAIN} --cloud runpod --zone US-KS-2 --gpus H100-SXM:8 --num-nodes 2 "
        "--accept-unenforced-limits",
        zone="zone: unset -> US-KS-2",
        num_nodes="2 nodes",
        accept_unenforced_limits="!No offer fits",
    ),
    step(f"{AGAIN} --race 2 --race-after 7m", race="race: unset -> 2", race_after="-> 420"),
    step(f"{AGAIN} --cloud vast", code=1, cloud="runpod -> vast"),
    step(f"{AGAIN} --region atlantis", code=1, region="ATLANTIS"),
    step(f"{AGAIN} --cpus 99+ --memory 9999+", cpus=r"-> 99\+", memory=r"-> 9999\+"),
    step(f"{AGAIN} --max-hourly-cost 0.03", max_hourly_cost=r"-> 0.03"),
    step(f"{AGAIN} -t no-such", code=1, t="no-such"),
    step(f"{AGAIN} --use-spot", code=1, use_spot="(?i)spot"),
    step(f"{AGAIN} --config runpod.no_such=1", code=2, config="no_such"),
    step(f"{AGAIN} --down", code=2, down="always deleted"),
    step(f"{AGAIN} --from 1", code=2, **{"from": "has no stages"}),
    step(
        f"{AGAIN} -i 17 --max-cost 23 --max-duration 5h --gpu-idle 11 --max-wait 7h "
        "--keep-failed 9m --job-recovery none --workdir code --fresh",
        i="autostop: unset -> 1020",
        max_cost=r"\$23.00",
        max_duration="max_duration: unset -> 18000",
        gpu_idle="11m of idle GPUs",
        max_wait="-> 25200",
        keep_failed="-> 540",
        job_recovery="-> NONE",
        workdir="Code: files",
        fresh="--fresh is not needed",
    ),
    step(f"{AGAIN} {CLONED}", git_url="cloned from git", git_ref="Code: old"),
    step(
        "jobs launch true --infra local --dryrun --sweep-file trials.csv --depends-on 1",
        sweep_file="3 jobs",
        depends_on="It will be cancelled",
    ),
]

SCENES = {
    "reruns and dependencies": RERUNS,
    "plans of launch": [
        *planned("launch --dryrun true", "-i 5"),
        step(f"launch --dryrun true {L4} --ports 81", ports="Ports are TCP only"),
        step(f"launch --dryrun -o json {L4} --fast", o='"choices"', fast="--fast is not needed"),
        step(f"launch --dryrun {L4}", dryrun=ASKS),
    ],
    "plans of managed jobs": [
        *managed("jobs launch --dryrun true"),
        step(
            "jobs launch --dryrun true --infra runpod --gpus L4:2 --num-jobs 3 --sweep A=1,2,3,4 "
            "--max-parallel 5 --trial-gpus 1 --max-wait 7h --job-recovery none -c mine -r",
            num_jobs="12 jobs",
            sweep="12 jobs",
            max_parallel="up to 5 machines",
            trial_gpus="2 at a time",
            max_wait="up to 7h",
            job_recovery="is not run again",
            c="Plan for mine",
            r="--retry-until-up is not needed",
        ),
        step(f"jobs launch true --dryrun -o json {L4}", o='"num_jobs": 1'),
        step(f"jobs launch true --dryrun {L4}", dryrun=ASKS),
    ],
    "plans of pools": [
        *managed("jobs pool apply pool.yaml --dryrun -p mine"),
        step(
            f"jobs pool apply pool.yaml -p p --workers 7 --dryrun -o json -d {L4}",
            p='"name": "p"',
            workers='"machines": 7',
            o='"plans"',
            d="--detach-run is not needed",
        ),
        step(f"jobs pool apply pool.yaml -p p --dryrun {L4}", dryrun=ASKS),
        step("jobs pool apply pool.yaml -p p --results out", code=2, results="has no results"),
        step(
            "jobs pool apply pool.yaml -p p --max-duration 1h", code=2, max_duration="has no max_"
        ),
    ],
    "plans of services": [
        *planned("serve up web.yaml --dryrun"),
        step(f"serve up web.yaml --dryrun {L4}", dryrun=ASKS),
        step("serve up web.yaml --dryrun --infra local --max-cost 23 --max-duration 5h", **ENDS),
        step("serve up portless.yaml --dryrun --ports 81", ports="!has no one port"),
        step("serve up web.yaml --dryrun --results out", code=2, results="has no `results`"),
        step("serve up web.yaml --gateway nowhere --infra local", code=1, gateway="nowhere"),
    ],
    "clusters": [
        step(
            f"launch -c one -n first --infra local show.yaml {SENT} --results out=got -y {LIMITS}",
            "status",
            c="Cluster one",
            n="Plan for first",
            results="got",
            y=ASKS,
            **GOT,
            **ARMED,
        ),
        step("autostop one --cancel", cancel="has no limits"),
        step(f"autostop --all -y {LIMITS}", all="one goes down", y=ASKS, **ARMED),
        step("autostop one --cancel"),
        step(f"launch -c git --infra local show.yaml {CLONED} -y", **FETCHED),
        step("exec git 'cat note' --git-url {repo}", git_url="cloned last"),
        step(f"exec git 'cat note' {CLONED}", git_ref="cloned first"),
        step("down git -y"),
        step("launch -c one setup.yaml --no-setup", no_setup="!setup ran"),
        step("launch -c one setup.yaml --repeat-setup", repeat_setup="setup ran"),
        step("launch -c one -d 'echo up; echo two'", d="Follow it"),
        step("logs one --tail 1", tail="!(?m)^up$"),
        step("logs one --timestamps", timestamps=r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d up$"),
        step("logs one --status", status="^SUCCEEDED"),
        step(
            f"exec one show.yaml {SENT} --results out=taken --isolated -n second {HINTS}",
            "queue one",
            results="taken",
            isolated="works in",
            n="second",
            **GOT,
            **IGNORED,
        ),
        step("exec one -d sleep 600", "logs one --no-follow", d="Follow it"),
        step("logs one --no-follow", no_follow=RETURNS),
        step("queue one -s -o json", s="!SUCCEEDED", o='"cluster": "one"'),
        step("cancel one --all -y", all="is cancelled", y=ASKS),
        step(f"launch -c one secret.yaml {VALUES}", code=3),
        step("stop --all -y", all="one is stopped", y=ASKS),
        step("start one -y --no-setup -f", no_setup="!needs", f="--force is not needed"),
        step("stop one -y"),
        step(f"start --all -y {VALUES} {LIMITS}", all="one is up", y=ASKS, **HIDDEN, **ARMED),
        step("down --all -y", all="one is down", y=ASKS),
        step("cost-report --days 0", days="!one"),
        step("cost-report --days 0 --all", all="one +GONE"),
        step("cost-report --by cloud -o csv", by='"cloud"', o=',"spent"'),
    ],
    "a rented cluster": [
        step(f"launch -c pod {L4} --ports 8080 --ports 8081 -y"),
        step(
            "exec pod true --infra runpod/*/CA-MTL-1 --gpus A40 --num-nodes 2 --cpus 99 "
            "--memory 999 "
            "--disk-size 999 --disk-tier best --image-id docker:my/own:7 --min-cuda 13.0 -t other "
            "--max-hourly-cost 0.03 --use-spot --ports 99 --config runpod.no_such=1",
            code=1,
            infra="asks for CA-MTL-1",
            gpus="asks for A40",
            t="asks for other",
            ports="Ignored here: ports",
            config="Ignored here: config",
            **{
                key: f"{key}: the task asks"
                for key in (
                    *("num_nodes", "cpus", "memory", "disk_size", "disk_tier", "image_id"),
                    *("min_cuda", "max_hourly_cost", "use_spot"),
                )
            },
        ),
        step("exec pod true --cloud vast", code=1, cloud="asks for vast"),
        step("exec pod true --region XX --zone YY", code=1, region="for XX", zone="for YY"),
        step("status -r -v", r="MiB", v="INSTANCE.*GPU USE"),
        step("status -o json", o='"name": "pod"'),
        step("status pod --ip", ip=r"\A[\d.]+\n\Z"),
        step("status pod --endpoints", endpoints="(?m)^8081: "),
        step("status pod --endpoint 8080", endpoint=r"\A\S+:\d+\n\Z"),
        step("status --watch", code=None, watch="Ctrl-C leaves"),
        step("down pod -y --purge", purge="no longer recorded"),
    ],
    "managed jobs": [
        step(
            f"jobs launch show.yaml --infra local {SENT} --results out=got -y",
            results="got",
            y=ASKS,
            **GOT,
        ),
        step(f"jobs launch show.yaml --infra local {CLONED} -y", **FETCHED),
        step(f"jobs launch secret.yaml --infra local -n third {VALUES} -y", code=3),
        step(f"jobs rerun -n third {VALUES} -y", code=3, n="job 3 failed", y=ASKS, **HIDDEN),
        step("jobs resume -n third", n="None of these waits for your word"),
        step(f"jobs rerun 3 {VALUES} -y -d", "jobs logs 3", d="Follow it"),
        step("jobs launch false --infra local --keep-failed 9m -y", code=1, keep_failed="is kept"),
        step(
            "jobs launch 'sleep 600' --infra local --max-duration 1s -y",
            code=130,
            max_duration="max_duration of 1 s",
        ),
        step("jobs launch 'sleep 600' --infra local -n long -y -d", d="Follow it"),
        step("jobs logs 6 --no-follow -r", no_follow=RETURNS, r="--refresh is not needed"),
        step("jobs logs -n third --no-follow", n="on third-3"),
        step("jobs logs 3 --no-follow --tail 1", tail="!running on"),
        step("jobs queue -n third -v -r", n="!long", v="CLUSTER", r="--refresh is not needed"),
        step("jobs queue -l 1 -a", l="!third", a="--all has no effect with --limit"),
        step("jobs queue --skip-finished -o json", skip_finished="!third", o='"name": "long"'),
        step("jobs queue -s failed", s="!long"),
        step("jobs logs 3 --no-follow --timestamps", timestamps=r"\d\d:\d\d:\d\d sky-ext: running"),
        step("jobs wait -n third", code=3, n="job 3 failed"),
        step("jobs wait long --timeout 3s", code=124, timeout="After 3 s of waiting"),
        step("jobs ssh --node 1 long true", code=2, node="has no node '1'"),
        step("jobs download long note --node 1", code=2, node="has no node '1'"),
        step("jobs show -n third -o json", n='"name": "third"', o='"attempts"'),
        step("jobs cancel -n long", n="Cancelled job 6"),
        step("jobs launch 'sleep 600' --infra local -y -d"),
        step("jobs cancel --all -y", all="Cancelled job 7", y=ASKS),
    ],
    "experiments": [
        step("jobs launch scored.yaml --infra local -y -n scored --sweep X=1,2 --max-parallel 1"),
        step("jobs queue scored --sort x", sort=r"Best: job \d+ \(X=1\)"),
        step("jobs queue scored --sort x --highest", highest=r"Best: job \d+ \(X=2\)"),
        step("jobs launch saving.yaml --infra local -y -n saving", code=3),
        step("jobs download saving --save previous", code=2, save="has no previous save"),
        step("jobs clean -n saving -y", n="of job 3", y=ASKS),
        step("jobs rerun saving -y", code=3),
        step("jobs clean --all -y", all="of job 3"),
    ],
    "pools": [
        step(
            f"jobs pool apply pool.yaml -p p --infra local {SENT} -y",
            "jobs pool logs p",
            y=ASKS,
            **GOT,
        ),
        step("jobs pool logs p --tail 1", tail="!has ay"),
        step(
            "jobs pool apply slow.yaml -p slow --infra local -y", "jobs pool logs slow --no-follow"
        ),
        step("jobs pool logs slow --no-follow", no_follow=RETURNS),
        step("jobs pool apply -p p --workers 1 --mode blue_green -y", mode="flags are ignored"),
        step("jobs launch 'sleep 600' -p p -y -d", p="for the pool's workers"),
        step("jobs cancel -p p -y", p="Cancelled job 1"),
        step("jobs pool status -v -o json", v="--verbose is not needed", o='"workers"'),
        step(
            f"jobs pool apply pool.yaml -p q --infra local {CLONED} -y",
            "jobs pool logs q",
            **FETCHED,
        ),
        step("jobs pool down --all -y", all="(?s)p is deleted.*q is deleted", y=ASKS),
    ],
    "services": [
        step(
            f"serve up web.yaml -n web --port 8765 --infra local {SENT} -y",
            "serve logs web --no-follow",
            n="Service web is READY",
            port=":8765",
            y=ASKS,
            **GOT,
        ),
        step("serve logs web --no-follow --tail 1", no_follow=RETURNS, tail="!has ay"),
        step("serve logs web --no-follow --controller", controller="Replica 1"),
        step("serve logs web --no-follow --load-balancer", load_balancer="!last line"),
        step("serve status web --endpoint", endpoint=r"\Ahttp\S+\n\Z"),
        step("serve status -v", v="requests a second"),
        step("serve status -o json", o='"replicas"'),
        step("serve token web --rotate", "serve token web", rotate=r"\A(\S+\n)\1\Z"),
        step("serve token web --name ann", "serve token web --list", name="ann"),
        step("serve token web --list", list=r"\Aann\ndefault\n\Z"),
        step("serve token web --name ann --revoke", revoke="ann is refused"),
        step("serve update web --port 8766", port=":8766"),
        step(
            "serve update web web.yaml --infra local --max-cost 23 --max-duration 5h",
            code=2,
            **ENDS,
        ),
        *planned("serve update web web.yaml", fits=2),
        step("serve update web portless.yaml --ports 81", code=2, ports="!has no one port"),
        step("serve update web web.yaml --results out", code=2, results="has no `results`"),
        step(
            f"serve update web web.yaml --infra local {CLONED} --mode blue_green -y",
            "serve logs web --no-follow",
            mode="switch together",
            y=ASKS,
            **FETCHED,
        ),
        step(
            f"serve update web web.yaml --infra local {SENT} -y",
            "serve logs web --no-follow",
            **GOT,
        ),
        step("serve down web --replica-id 3 -y", replica_id="Replica 3 is deleted"),
        step("serve down web --replica-id 3 --purge", code=2, purge="exclude each other"),
        step("serve down web --replica-id 3 --force", code=2, force="exclude each other"),
        step(
            "serve rollback web --mode blue_green -y -d -v",
            "serve status web",
            v="Ruled out",
            mode="switch together",
            d="updating",
            y=ASKS,
        ),
        step(
            f"serve up web.yaml -n git --infra local {CLONED} -y",
            "serve logs git --no-follow",
            **FETCHED,
        ),
        step("serve update git web.yaml --infra local -y -d", "serve status git", d="updating"),
        step("serve up web.yaml -n late --infra local -y -d", d="Service late is (?!READY)"),
        step("serve down --all -y", all="(?s)(is down.*){3}", y=ASKS),
    ],
    "volumes and listings": [
        step(
            "volumes create data --infra runpod/US-KS-2 --size 37 -y",
            infra="in runpod/US-KS-2",
            size="37 GB",
            y=ASKS,
        ),
        step("volumes ls -o json", o='"size_gb": 37'),
        step("volumes delete data --purge -y", purge="is forgotten", y=ASKS),
        step("volumes create old --infra runpod --id no-such", code=2, id="no-such"),
        step("validate --schema", schema="json-schema.org"),
        step("check runpod -v", v="Account: "),
        step("check runpod -o json", o='"ready": true'),
        step("gpus L4 --infra runpod -v", infra="!vast|azure", v="INSTANCE"),
        step("gpus L4 --cloud runpod --region US-KS-2", cloud="runpod", region="!EU-RO-1"),
        step(
            "gpus --infra runpod --all --all-regions",
            all="INSTANCE",
            all_regions="(?s)EU-RO.*US-KS",
        ),
        step("gpus L4 --infra runpod --use-spot", use_spot="!L4:1"),
        step("gpus --names -o json", names='"vendor"', o=r"\A\["),
        step("gateway status -o json", o=r"\A\[\]"),
        step("controller status -o json", o='"rented": null'),
    ],
    "gateways and the controller": [
        step("gateway up front --infra runpod", code=2, infra="cannot hold a gateway"),
        step("gateway up front --infra azure --domain a_b", code=2, domain="is not a domain"),
        step("gateway up front --infra azure --email nobody", code=2, email="is not an email"),
        step("gateway up front --infra azure -t no-such", code=1, t="no-such"),
        step("gateway up front --infra azure -v", code=2, v="Ruled out"),
        step(
            "controller up --infra runpod --key A=1 --disk-size 37 -i 17 -v",
            code=2,
            v="Ruled out",
            infra="runpod/",
            key="!needs keys",
            disk_size="volume of 37 GB",
            i="17m idle",
        ),
        step("controller up --infra runpod --keys b.env", code=2, keys="!needs keys"),
        step("controller up --infra runpod --key-file a=b.env", code=2, key_file="!needs keys"),
        step("controller up --infra runpod --identity me", code=2, identity="takes no identity"),
        step("controller up --infra runpod --key A=1 -t no-such", code=1, t="no-such"),
    ],
}

# These flags act only after a fault, or on what is slow to rent. Each test gives its flag.
_FAULTS = "clusters/flags/test_after_faults.py::test_"
ELSEWHERE = {
    "launch -r": f"{_FAULTS}a_stopped_cluster_waits_for_capacity_only_when_asked",
    "start -r": f"{_FAULTS}a_stopped_cluster_waits_for_capacity_only_when_asked",
    "stop --force": f"{_FAULTS}force_goes_ahead_although_a_bucket_is_not_saved",
    "down --force": f"{_FAULTS}force_goes_ahead_although_a_bucket_is_not_saved",
    "gateway down -y": f"{_FAULTS}purge_forgets_a_gateway_that_cannot_be_deleted",
    "gateway down --purge": f"{_FAULTS}purge_forgets_a_gateway_that_cannot_be_deleted",
    "controller down --purge": f"{_FAULTS}purge_forgets_the_controllers_volume_and_leaves_it",
    "controller up --accept-unenforced-limits": f"{_FAULTS}an_unguarded_controller_needs_a_word",
    "status --all-owners": (
        "clusters/limits/test_orphans.py::"
        "test_another_owners_machines_are_listed_only_when_asked_and_never_touched"
    ),
    "gateway up -y": (
        "services/test_gateways.py::test_a_gateway_carries_services_over_https_and_survives_a_reboot"
    ),
    **dict.fromkeys(
        ("controller up -y", "controller down -y", "controller down --force"),
        "controller/test_controller.py::test_a_key_file_a_pool_and_a_controller_that_is_lost",
    ),
}
