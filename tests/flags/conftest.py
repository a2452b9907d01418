from tests.buckets.conftest import launch, rclone, store, with_rclone  # noqa: F401
from tests.jobs.conftest import on_local, on_pod  # noqa: F401
