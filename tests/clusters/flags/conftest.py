from tests.clusters.jobs.conftest import on_local, on_pod  # noqa: F401
from tests.data.buckets.conftest import launch, rclone, store, with_rclone  # noqa: F401
