import pytest

from tests.checkpoints.trainer import Trainer


@pytest.fixture
def trainer(jobs, pods, task_file):
    return Trainer(jobs, pods, task_file)
