from hyperhooks.findings import Check, Finding
from hyperhooks.report.summary import Summary


def test_closing_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = [
        {"root": "model", "part": "vision", "trainable": 0, "total": 86_000_000},
        {"root": "model", "part": "text", "trainable": 4096, "total": 2_000_000},
    ]
    checks = [Check("a", "passed"), Check("b", "failed"), Check("c", "skipped", "why")]
    findings = [Finding("no-gradient", "error", ""), Finding("spike", "info", "")]
    assert Summary(
        findings, checks, [], "finished", 3, trained, tmp_path / "runs" / "a"
    ).closing_lines().splitlines() == [
        "hyperhooks: 1 error (no-gradient), 1 note",
        "  Trained: 4,096 of 88.0M parameters (text: 4,096 of 2.0M)",
        "  Frozen: vision: 86.0M",
        "  Checks: 1 passed, 1 failed, 1 skipped",
        "  Record: runs/a",
    ]


def test_a_run_that_checked_nothing_is_not_called_faultless():
    assert Summary(
        [], [Check("a", "skipped")], [], "finished", 3, [{"total": "many"}], None
    ).closing_lines().splitlines() == [
        "hyperhooks: nothing was checked",
        "  Checks: 0 passed, 0 failed, 1 skipped",
        "  Record: none could be written",
    ]
