from recording import row

from hyperhooks.collector.rows import Rows
from hyperhooks.records import cells_of


def holding(*rows):
    written = []
    held = Rows(written.append)
    for item in rows:
        held.put(item)
    return held, written


def test_a_later_row_takes_the_place_of_one_with_its_key():
    held, written = holding(row(name="a"), row(name="b"), row([5.0], name="a"))
    held.flush()
    assert written == [cells_of([row([5.0], name="a"), row(name="b")])]


def test_keys_with_one_hash_keep_their_own_rows():
    assert hash(-1) == hash(-2)
    rows = row(call=-1), row(call=-2)
    held, written = holding(rows[0])
    assert held.get(("model", "layer", "output", 0, -2, "")) is None
    held.put(rows[1])
    held.flush()
    assert written == [cells_of(rows)]


def test_gradients_stay_until_the_last_micro_batch_has_replaced_them():
    held, written = holding(row(), row(kind="grad"), row(name="b"))
    held.flush()
    held.put(row([5.0], kind="grad"))
    held.flush(everything=True)
    assert written == [cells_of([row(), row(name="b")]), cells_of([row([5.0], kind="grad")])]


def test_a_retracted_call_leaves_its_weights_and_the_rows_around_it():
    rows = [row(order=0), row(kind="param", order=1), row(call=1, order=2), row(call=2, order=3)]
    held, written = holding(*rows)
    held.retract(1, 3)
    assert held.get(("model", "layer", "output", 0, 2, "")) == rows[3]
    held.flush()
    assert written == [cells_of(rows[:2] + rows[3:])]
