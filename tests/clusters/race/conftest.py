import pytest


@pytest.fixture(autouse=True)
def quick_clouds(request):
    if "cli" in request.fixturenames:
        request.getfixturevalue("cli").configure(plan_timeout=120)  # a busy machine drops no cloud
    for name in {"azure", "nebius", "runpod", "vast"} & set(request.fixturenames):
        request.getfixturevalue(name).boot_delay = 0
