from tests.data.buckets.conftest import launch  # noqa: F401
