import pytest

from hyperhooks.analysis.progress import behind, spans
from hyperhooks.store import Progress


@pytest.mark.parametrize(
    ("places", "late"),
    [
        ([(3, "backward"), (3, "data"), (3, "backward")], [1]),
        ([(4, "data"), (3, "between")], [1]),
        ([(0, "evaluation"), (0, "backward")], [0]),
        ([(3, "evaluation"), (3, "between")], [0]),
        ([(3, "evaluation"), (3, "update")], [1]),
        ([(3, "forward"), (3, "forward")], []),
        ([(2, "between", "finished"), (3, "backward")], [1]),
        ([(2, "between", "finished"), (3, "between", "finished")], []),
        ([], []),
    ],
)
def test_who_is_behind(places, late):
    progress = {
        rank: Progress(step, phase, step, *(status or ["running"]), 0, 0)
        for rank, (step, phase, *status) in enumerate(places)
    }
    assert behind(progress) == late


def test_spans():
    assert spans([0, 1, 2, 4, 6, 7]) == ["0-2", "4", "6-7"]
