import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_dynamo(no_failure_of_ours):
    torch.compiler.reset()
    yield
    torch.compiler.reset()
