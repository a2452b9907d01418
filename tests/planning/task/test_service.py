"""The `service` section."""

import json

import pytest

import sky_ext
from sky_ext.task import service
from sky_ext.task.spec import Probe, Routing, Scaling, ServiceSpec
from sky_ext.task.task import StoredTask


def test_every_key_of_skypilots_is_read_and_no_secret_is_kept(read):
    task = read(
        """
        envs: {PORT: 8080, MODEL: 'a "b"'}
        secrets: {KEY: null}
        service:
          ports: $PORT
          readiness_probe:
            path: /v1/chat
            initial_delay_seconds: 1800
            timeout_seconds: 30
            endpoint_probe_interval_seconds: 5
            consecutive_failure_threshold_timeout: 2m
            headers: {Authorization: Bearer $KEY}
            post_data: {model: $MODEL, n: 1, t: 0.5, stream: False, stop: null, s: ['1', 007]}
          replica_policy:
            min_replicas: 0
            max_replicas: 4
            target_qps_per_replica: 2.5
            upscale_delay_seconds: 0
            downscale_delay_seconds: 60
            num_overprovision: 1
            base_ondemand_fallback_replicas: 2
            dynamic_ondemand_fallback: true
            spot_placer: dynamic_fallback
          load_balancing_policy: round_robin
          load_balancer: {stream_timeout_seconds: 30}
        """,
        *("--secret", "KEY=hush"),
    )

    spec = task.service
    assert (spec.port, spec.routing) == (8080, Routing(round_robin=True, stream_timeout=30))
    assert spec.scaling == Scaling(0, 4, 2.5, None, 60, 0, 60, 1, 2, True, True)
    asked = service.fill_probe(spec.probe, {**task.envs, **task.secrets})
    assert asked == Probe(
        "/v1/chat", 1800, 30, 5, 120, asked.body, {"Authorization": "Bearer hush"}
    )
    body = {"model": 'a "b"', "n": 1, "t": 0.5, "stream": False, "stop": None, "s": ["1", "007"]}
    assert json.dumps(json.loads(asked.body)) == json.dumps(body)
    assert "hush" not in repr(StoredTask.of(task))


def test_the_port_is_the_only_published_one(read):
    assert read("service: {}\nresources: {ports: 80}").service == ServiceSpec(80)
    assert read("service: {}\nresources: {ports: [80, 81]}").service.port is None
    assert read("service: {replicas: 0}", "--ports", "81").service.scaling == Scaling(0, 0)


def test_balancing_and_targets_by_gpu_are_approximated_with_a_notice(read):
    task = read(
        """
        resources: {accelerators: {A100: 1, L4: 1}}
        service:
          load_balancing_policy: instance_aware_least_load
          replica_policy:
            min_replicas: 1
            max_replicas: 3
            target_qps_per_replica: {"A100:1": 10, "L4:1": 2.5, T4: 1}
        """
    )

    assert (task.service.scaling.rate, task.service.routing.round_robin) == (2.5, False)
    assert "is served by least_load" in task.notices[0]
    assert "2.5 requests a second, the figure for L4:1" in task.notices[1]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("replicas: 2, replica_policy: {min_replicas: 1}", "cannot be given together"),
        ("replica_policy: {max_replicas: 1}", "lacks min_replicas"),
        ("replica_policy: {min_replicas: 2, max_replicas: 1}", "below min_replicas"),
        ("replica_policy: {min_replicas: 1, max_replicas: 2}", "Nothing says when"),
        ("replica_policy: {min_replicas: 1, target_qps_per_replica: 1}", "needs max_replicas"),
        ("replica_policy: {target_qps_per_replica: {'L4:1': fast}}", "not a number above zero"),
        ("replica_policy: {target_qps_per_replica: {'L4:1': }}", "lacks a number"),
        ("replica_policy: {target_qps_per_replica: {}}", "lacks a number"),
        ("min_replicas: 1", "belongs under `replica_policy`"),
        ("replicas: 101", "limit of 100"),
        ("replicas: -1", "not a number of replicas"),
        ("ports: 8000-8001", "not one port"),
        ("readiness_probe: health", "Start it with /"),
        ("readiness_probe: {post_data: '{oops'}", "not JSON"),
        ('readiness_probe: {headers: {A: "b\\r\\nC: d"}}', "one line"),
        ("readiness_probe: {headers: {'A: b': c}}", "not a header's name"),
        ("tls: {keyfile: k}", "needs both"),
    ],
)
def test_a_mistake_is_named(refusal, section, words):
    assert words in refusal(f"service: {{{section}}}")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"service": None}, "no `service` section"),
        ({"service": {}}, "no one port"),
        ({"run": None}, "no `run`"),
        ({"results": {"out": "."}}, "no `results`"),
    ],
)
def test_what_cannot_be_a_service_is_refused_before_any_plan(cloud_env, keys, words):
    task = sky_ext.Task.from_dict({"run": "serve", "service": {"ports": 80}, **keys})

    with pytest.raises(sky_ext.SkyExtError, match=words):
        sky_ext.serve_up(task)


def test_launch_runs_a_service_file_as_one_cluster(cli, task_file):
    path = task_file(name="one", run="echo ran", service={"replicas": 3, "ports": 80})

    result = cli.run("launch", path, "--infra", "local", "-y")

    assert ("ran" in result.stdout, list(cli.status())) == (True, ["one"])
    assert "one cluster, with no gateway" in result.stderr
