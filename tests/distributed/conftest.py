import pytest
from distributed.jobs import Job


def _job(size):
    job = Job(size)
    yield job
    job.stop()


@pytest.fixture(scope="session")
def two_ranks():
    yield from _job(2)


@pytest.fixture(scope="session")
def four_ranks():
    yield from _job(4)
