import pytest

from sky_ext.task.spec import Accelerator, Amount, Limits, Resources


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("infra: RunPod", {"cloud": "runpod"}),
        ("infra: runpod/NO/EUR-NO-1", {"cloud": "runpod", "region": "NO", "zone": "EUR-NO-1"}),
        ("infra: '*/eastus'", {"region": "eastus"}),
        ("infra: runpod/*/US-TX-3", {"cloud": "runpod", "zone": "US-TX-3"}),
        ("infra: vast/Florida, US, NA", {"cloud": "vast", "region": "Florida, US, NA"}),
        ("infra: k8s/a/b/c", {"cloud": "k8s", "region": "a/b/c"}),
        ("{cloud: AWS, region: r, zone: 1}", {"cloud": "aws", "region": "r", "zone": "1"}),
        ("cpus: 8", {"cpus": Amount(8)}),
        ("cpus: '0.5+'", {"cpus": Amount(0.5, True)}),
        ("memory: 32", {"memory_gb": Amount(32)}),
        ("memory: 32+", {"memory_gb": Amount(32, True)}),
        ("memory: 32GB", {"memory_gb": Amount(32)}),
        ("memory: 512 mb+", {"memory_gb": Amount(0.5, True)}),
        ("instance_type: 1x-RTX_5090-32-65536", {"instance_type": "1x-RTX_5090-32-65536"}),
        ("use_spot: True", {"use_spot": True}),
        ("use_spot: 'no'", {"use_spot": False}),
        ("disk_size: '256'", {"disk_gb": 256}),
        ("disk_size: 1_000", {"disk_gb": 1000}),
        *((f"disk_size: 1048577{unit}", {"disk_gb": 2}) for unit in ("KB", "Ki")),
        *((f"disk_size: 2048{unit}", {"disk_gb": 2}) for unit in ("MB", "Mi")),
        *((f"disk_size: 2{unit}", {"disk_gb": 2}) for unit in ("GB", "Gi", " GiB", "g")),
        *((f"disk_size: 1.5{unit}", {"disk_gb": 1536}) for unit in ("TB", "Ti")),
        *((f"disk_size: 1{unit}", {"disk_gb": 1024**2}) for unit in ("PB", "Pi")),
        ("{disk_size: 50, ephemeral_storage: 80Gi}", {"disk_gb": 80}),
        *(
            (f"disk_tier: {tier.title()}", {"disk_tier": tier})
            for tier in ("low", "medium", "high", "ultra", "best")
        ),
        ("max_hourly_cost: $2.50", {"max_hourly_cost": 2.5}),
        ("min_cuda: 12.10", {"min_cuda": (12, 10)}),
        ("min_cuda: 13", {"min_cuda": (13, 0)}),
        ("ports: 8080", {"ports": (8080,)}),
        ("ports: '80,443'", {"ports": (80, 443)}),
        ("ports: [9000, 8000-8002, '8001']", {"ports": (8000, 8001, 8002, 9000)}),
        ("ports: []", {}),
        ("image_id: docker:a/b:1.0", {"image_id": "docker:a/b:1.0"}),
        ("image_id: runpod/base:1", {"image_id": "runpod/base:1"}),
        ("image_id: {eastus: one, westus: two}", {"image_id": {"eastus": "one", "westus": "two"}}),
        ("{image_id: null, accelerator_args: ~, cpus: }", {}),
        ("labels: {team: ml, year: 2026}", {"labels": {"team": "ml", "year": "2026"}}),
    ],
)
def test_each_spelling_of_a_resource_gives_its_value(read, text, expected):
    assert read(f"resources:\n  {text}").candidates == (Resources(**expected),)


@pytest.mark.parametrize(
    ("text", "expected", "ordered"),
    [
        ("accelerators: H100", [Accelerator("H100")], False),
        ("gpus: RTX 4090:8", [Accelerator("RTX 4090", 8)], False),
        ("gpus: 4090", [Accelerator("4090")], False),
        ("accelerators: A10g:0.5", [Accelerator("A10g", 0.5)], False),
        ("accelerators: A100-80GB:2", [Accelerator("A100-80GB", 2)], False),
        ("accelerators: {H100: 8}", [Accelerator("H100", 8)], False),
        ("accelerators: {H100:2, L4}", [Accelerator("H100", 2), Accelerator("L4")], False),
        ("accelerators: [H100:2, L4:1]", [Accelerator("H100", 2), Accelerator("L4")], True),
        ("accelerators: [H100: 2, L4: 1]", [Accelerator("H100", 2), Accelerator("L4")], True),
        ("accelerators: 80GB+", [Accelerator(None, 1, Amount(80, True))], False),
        ("accelerators: 24GB:2", [Accelerator(None, 2, Amount(24))], False),
        ("gpus: NVIDIA:80gb+:4", [Accelerator(None, 4, Amount(80, True), "nvidia")], False),
    ],
)
def test_each_spelling_of_gpus_gives_its_candidates(read, text, expected, ordered):
    task = read(f"resources:\n  {text}")
    assert [candidate.accelerator for candidate in task.candidates] == expected
    assert task.ordered == ordered


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cpus: 1", Limits()),
        ("autostop: true", Limits(300, down=False)),
        ("autostop: false", Limits(-1)),
        ("autostop: 0", Limits(60, down=False)),
        ("autostop: 10", Limits(600, down=False)),
        ("autostop: 90s", Limits(90, down=False)),
        ("autostop: 30m", Limits(1800, down=False)),
        ("autostop: 2h", Limits(7200, down=False)),
        ("autostop: 1d", Limits(86400, down=False)),
        ("autostop: 1w", Limits(604800, down=False)),
        ("autostop: {down: true}", Limits(300, down=True)),
        ("autostop: {idle_minutes: 2, wait_for: none}", Limits(120, "none", down=False)),
        ("autostop: {idle_minutes: -1, down: yes}", Limits(-1, down=True)),
        ("{max_cost: 20, max_duration: 1h 30min}", Limits(max_cost=20, max_duration=5400)),
        ("any_of: [{cloud: a, max_cost: 2}, {cloud: b, max_cost: 2}]", Limits(max_cost=2)),
    ],
)
def test_each_spelling_of_a_limit_gives_its_value(read, text, expected):
    assert read(f"resources:\n  {text}").limits == expected


def test_a_task_that_asks_for_a_stop_is_not_deleted_by_the_default(read):
    limits = read("resources: {autostop: 10}").limits
    assert limits.over(Limits(idle_seconds=60, down=True)).down is False


@pytest.mark.parametrize("key", ["any_of", "ordered"])
def test_each_alternative_overrides_the_outer_keys(read, key):
    task = read(f"""
        resources:
          infra: azure/eastus
          accelerators: L4
          labels: {{a: 1}}
          {key}:
            - infra: runpod
              labels: {{b: 2}}
            - gpus: {{T4, A10}}
        """)
    assert [(c.cloud, c.region, c.accelerator.name, c.labels) for c in task.candidates] == [
        ("runpod", None, "L4", {"a": "1", "b": "2"}),
        ("azure", "eastus", "T4", {"a": "1"}),
        ("azure", "eastus", "A10", {"a": "1"}),
    ]
    assert task.ordered == (key == "ordered")


def test_an_outer_set_of_gpus_multiplies_any_of(read):
    task = read("resources: {gpus: {L4, T4}, any_of: [cloud: runpod, cloud: vast]}")
    assert [(c.cloud, c.accelerator.name) for c in task.candidates] == [
        (cloud, gpu) for cloud in ("runpod", "vast") for gpu in ("L4", "T4")
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{infra: runpod, region: US}", "infra and region cannot be given together"),
        ("infra: a/b/c/d", "cloud/region/zone"),
        ("infra: local.", "'local.' is not a place"),
        ("cloud: runpod/US", "Use `infra`"),
        ("cloud: [runpod, vast]", "use any_of"),
        ("{gpus: L4, accelerators: T4}", "cannot be given together"),
        ("gpus: H100:0", "'H100:0' is not a GPU"),
        ("gpus: H100:1.5", "is not a GPU"),
        ("gpus: 2", "is not a GPU"),
        ("gpus: H100, L4", "{H100:1, L4:1} for any"),
        ("gpus: []", "is empty"),
        ("gpus: tpu-v4-8", "is a TPU"),
        ("memory: 4x", "per vCPU"),
        ("cpus: nan", "is not a number of vCPUs"),
        ("disk_size: 1,000", "has a comma"),
        ("disk_size: 1e999", "is not a disk size"),
        ("max_cost: 2,50", "has a comma"),
        ("max_cost: 0", "above zero"),
        ("max_duration: 90", "has no unit"),
        ("max_duration: 1h30", "is not a length of time"),
        ("max_duration: 0s", "above zero"),
        ("autostop: soon", "is not an idle time"),
        ("use_spot: maybe", "is not true or false"),
        ("disk_tier: fast", "low, medium, high, ultra, best"),
        ("ports: 70000", "from 1 to 65535"),
        ("ports: 90-80", "is not a port"),
        ("ports: 8,888", "one port or two"),
        ("image_id: 'docker:'", "is not an image"),
        ("{any_of: [cpus: 1], ordered: [cpus: 2]}", "cannot be given together"),
        ("any_of: [any_of: [cpus: 1]]", "cannot be nested"),
        ("any_of: []", "is empty"),
        ("{gpus: {L4, T4}, ordered: [cpus: 1]}", "its own `accelerators`"),
        ("{gpus: [L4, T4], any_of: [cpus: 1]}", "its own `accelerators`"),
        ("any_of: [max_cost: 1, cpus: 2]", "directly under `resources`"),
    ],
)
def test_a_wrong_resource_is_refused_with_its_line_and_cause(refusal, text, words):
    message = refusal(f"resources:\n  {text}")
    assert message.startswith("task.yaml, line 2: ")
    assert words in message
