import pytest

from hyperhooks import Code, Severity
from hyperhooks.collector.checks import Checks
from hyperhooks.collector.triage import MOST_PER_CODE, Triage
from hyperhooks.config import Rule

SYMPTOM = Code("symptom", Severity.ERROR)
CAUSE = Code("cause", Severity.WARNING, explains=("symptom",))


def test_a_cause_folds_its_symptoms_then_and_later():
    triage, cause = Triage([]), CAUSE.finding("c")
    assert triage.admit([SYMPTOM.finding("s", owner_fqn="a"), cause]) == [cause]
    assert triage.admit([SYMPTOM.finding("s", owner_fqn="b"), cause]) == []


def test_a_cause_can_be_limited_to_a_module():
    inside, outside = (SYMPTOM.finding("s", owner_fqn=name) for name in ("vision.0", "vision_head"))
    cause = CAUSE.finding("c", explains_under=("vision",))
    assert Triage([]).admit([inside, outside, cause]) == [outside, cause]


def test_an_info_hides_no_alarm():
    findings = [CAUSE.finding("c", severity="info"), SYMPTOM.finding("s")]
    assert Triage([]).admit(findings) == findings


def test_of_two_that_explain_each_other_the_first_stands():
    first, second = (CAUSE.finding("c", owner_fqn=name, explains=("cause",)) for name in "ab")
    assert Triage([]).admit([first, second]) == [first]


def test_repeats_are_dropped_and_a_flood_is_bounded():
    triage = Triage([])
    assert len(triage.admit([SYMPTOM.finding("s", step=step) for step in range(3)])) == 1
    assert (
        len(triage.admit([CAUSE.finding("c", step=n, facts={"recurs": True}) for n in range(99)]))
        == MOST_PER_CODE
    )


@pytest.mark.parametrize(
    ("owner", "severity"), [("vision", None), ("vision.0.weight", None), ("text", "info"), (None, "info")]
)
def test_the_last_rule_that_applies_counts(owner, severity):
    triage = Triage([Rule(code="symptom", severity="info"), Rule(code="symptom", names=["vision.*"])])
    graded = triage.grade(SYMPTOM.finding("s", owner_fqn=owner))
    assert (graded and graded.severity) == severity


def test_a_check_that_never_ran_or_broke_off_is_not_passed():
    checks = Checks()
    checks.declare(["idle", "broken", "fine", "silenced"])
    for name in ("broken", "fine", "silenced"):
        checks.passed(name)
    checks.abandon("broken", "it raised")
    checks.passed("broken")
    checks.note_alarm("silenced", SYMPTOM.finding("s"), None)
    assert [check.status for check in checks.results()] == ["skipped", "skipped", "passed", "skipped"]
