"""What tasks with buckets need, in the tests of every folder."""

from tests.fakes.bucket_store import KEY_ID, SECRET

SECRETS = (f"--secret=AWS_ACCESS_KEY_ID={KEY_ID}", f"--secret=AWS_SECRET_ACCESS_KEY={SECRET}")


def mounted(url):
    return {"source": url, "mode": "MOUNT"}
