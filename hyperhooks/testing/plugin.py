"""The pytest plugin. Every suite loads it, so it imports nothing until its fixture is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from hyperhooks.testing.fixture import BaselineCheck


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("hyperhooks").addoption(
        "--hyperhooks-update", action="store_true", help="write the baselines of `hyperhooks_baseline` anew"
    )


@pytest.fixture
def hyperhooks_baseline(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> BaselineCheck:
    """`with hyperhooks_baseline(model, optimizer): train()` holds the steps against a committed baseline."""
    from hyperhooks.testing.fixture import BaselineCheck

    module = request.path
    test = request.node.nodeid.partition("::")[2]
    update = request.config.getoption("--hyperhooks-update")
    return BaselineCheck(
        module.parent / "baselines" / module.stem, test, tmp_path_factory.mktemp("hyperhooks"), update
    )
