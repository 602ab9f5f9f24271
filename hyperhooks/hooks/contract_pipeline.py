"""The contract's checks that come before the first step: field ownership, label shift and revision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hyperhooks.collector.context import Context
from hyperhooks.findings import Code, Severity
from hyperhooks.records import Contract

FRAMEWORK_FIELDS = ("input_ids", "labels", "shift_labels")
OWNERSHIP = "contract-field-ownership"
LABEL_SHIFT = "contract-label-shift"
REVISION = "contract-processor-revision"

TWO_OWNERS = Code("field-has-two-owners", Severity.ERROR, "one owner's value silently replaces the other's.")
NO_OWNER = Code("field-has-no-owner", Severity.ERROR, "nothing will put this field into the batch.")
SHIFT_MISMATCH = Code(
    "label-shift-mismatch",
    Severity.ERROR,
    "the model learns to predict the wrong position, and the loss still falls.",
    explains=("labels-shifted-twice", "labels-not-shifted"),
)
NO_REVISION = Code(
    "processor-revision-missing", Severity.ERROR, "nobody can tell later which tokenizer made these ids."
)


def _origin(processor: Any) -> str | None:
    for holder in (processor, getattr(processor, "tokenizer", None)):
        if origin := getattr(holder, "name_or_path", None) or getattr(holder, "_name_or_path", None):
            return str(origin)
    return None


def field_owners(adapters: Sequence[Any]) -> dict[str, list[str]]:
    owners = {field: ["framework"] for field in FRAMEWORK_FIELDS}
    for adapter in adapters:
        for field in dict.fromkeys(adapter.runtime_input_fields() or ()):
            owners.setdefault(field, []).append(type(adapter).__name__)
    return owners


def check_ownership(contract: Contract, owners: dict[str, list[str]], context: Context) -> None:
    context.passed(OWNERSHIP)
    for field, names in owners.items():
        if len(names) > 1:
            finding = TWO_OWNERS.finding(
                f"{field} is supplied by both {' and '.join(names)}.",
                phase="D2",
                owner_fqn=field,
                facts={"field": field, "owners": names},
                remediation=f"take {field} out of {names[-1]}.runtime_input_fields().",
            )
            context.report(finding, OWNERSHIP)
    for field in contract.runtime_fields:
        if field not in owners:
            finding = NO_OWNER.finding(
                f"The contract needs {field} at run time, but no adapter supplies it.",
                phase="D2",
                owner_fqn=field,
                facts={"field": field, "ownership": owners},
                remediation=f"give ContractHook an adapter whose runtime_input_fields() returns {field}.",
                related_config=["contract.runtime_fields"],
            )
            context.report(finding, OWNERSHIP)


def check_shift(contract: Contract, shifted: bool | None, context: Context) -> None:
    expected = contract.labels_are_shifted
    if expected is None or shifted is None:
        side = "contract" if expected is None else "data pipeline"
        context.skip(f"the {side} does not say whether labels are shifted", LABEL_SHIFT)
    elif bool(expected) == bool(shifted):
        context.passed(LABEL_SHIFT)
    else:
        words = {True: "shifted", False: "unshifted"}
        finding = SHIFT_MISMATCH.finding(
            f"The model expects {words[bool(expected)]} labels, "
            f"but the pipeline gives {words[bool(shifted)]} ones.",
            phase="D2",
            owner_fqn="labels",
            facts={"contract": expected, "pipeline": shifted},
            remediation="shift the labels in exactly one place: the pipeline or the model.",
            related_config=["contract.labels_are_shifted"],
        )
        context.report(finding, LABEL_SHIFT)


def check_revision(contract: Contract, processors: Sequence[Any], context: Context) -> None:
    if not contract.processor_revision_required:
        context.skip("the contract requires no revision", REVISION)
        return
    if any(map(_origin, processors)):
        context.passed(REVISION)
        return
    finding = NO_REVISION.finding(
        "The contract requires a revision, but no tokenizer or processor has name_or_path.",
        phase="D2",
        facts={"processors": sorted({type(processor).__name__ for processor in processors})},
        remediation="load the tokenizer with from_pretrained, and pass it to ContractHook as `processors`.",
        related_config=["contract.processor_revision_required"],
    )
    context.report(finding, REVISION)
