"""Holds the data pipeline and the first training step against a `Contract`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hyperhooks.collector.context import Context
from hyperhooks.config import ContractSection
from hyperhooks.events import BackwardStart, Call, Event, Hook, Root, RootCall, RootFailure, RunEnd
from hyperhooks.files import nearest
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks import contract_pipeline as pipeline
from hyperhooks.records import Contract
from hyperhooks.tensors.measure import describe
from hyperhooks.tensors.nested import flatten
from hyperhooks.validation import validate

FIELDS = "contract-required-fields"
CHECKS = (pipeline.OWNERSHIP, pipeline.LABEL_SHIFT, pipeline.REVISION, FIELDS)
FIELD_MISSING = Code(
    "required-field-missing",
    Severity.ERROR,
    "the model trains without this input, and the loss still falls.",
    explains=("batch-field-dropped", "no-gradient", "tower-never-runs"),
)


def declared_contract(root: Root) -> Contract | None:
    """The contract that a model, or a model inside it, carries as `hyperhooks_contract`."""
    for _, module in root.named_modules():
        declared = vars(module).get("hyperhooks_contract", getattr(type(module), "hyperhooks_contract", None))
        if declared is not None:
            declared = module.hyperhooks_contract
            return _as_contract(
                declared() if callable(declared) else declared, f"{root.kind}.hyperhooks_contract"
            )
    return None


def _as_contract(value: Any, source: str) -> Contract:
    return value if isinstance(value, Contract) else validate(ContractSection, value, source).contract()


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _outline(value: Any) -> dict[str, Any]:
    """Shapes and dtypes, and never values: the record holds no training data."""
    tensors = {slot: describe(tensor) for slot, tensor in flatten(value)[:16]}
    shapes = {slot: {"shape": list(info.shape), "dtype": info.dtype} for slot, info in tensors.items()}
    kind = {"type": "None" if value is None else type(value).__name__}
    return {**kind, **shapes[""]} if "" in shapes else {**kind, "tensors": shapes} if shapes else kind


class ContractHook(Hook):
    """Without a `contract`, the model's own is used; with neither, the inputs are only recorded.

    `adapter` is an object with `runtime_input_fields()`, or several. `labels_are_shifted` and
    `source_type` describe the data pipeline. What is left out, a trainer's integration fills in.
    """

    def __init__(
        self,
        contract: Contract | Mapping[str, Any] | None = None,
        *,
        adapter: Any = None,
        labels_are_shifted: bool | None = None,
        source_type: str | None = None,
        processors: Any = None,
    ) -> None:
        self.contract = None if contract is None else _as_contract(contract, "contract")
        self.checks = () if contract is None else CHECKS
        self.inputs: dict[str, dict[str, Any]] = {}
        """The first training step's fields, each with its type, shape and dtype."""
        self.more_processors: Callable[[], Iterable[Any]] = list
        self._adapters = _listed(adapter)
        self._labels_are_shifted = labels_are_shifted
        self._source_type = source_type
        self._processors = _listed(processors)
        self._pipeline: dict[str, Any] | None = None
        self._seen: list[tuple[Call, dict[str, dict[str, Any]]]] = []
        self._judged = False

    def on_step_start(self, event: Event, context: Context) -> None:
        if self._judged:
            context.sleep()
        else:
            self._check_pipeline(context)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if self._judged:
            return
        self._check_pipeline(context)
        self._seen = self._seen[-64:]
        self._seen.append((event.call, {name: _outline(value) for name, value in event.fields.items()}))
        # Where other models may still be called, or this may be a validation, backward settles it.
        if not (
            context.run.discovers or event.call.doubtful or event.call.name or len(context.run.roots) > 1
        ):
            self._check_fields(context, now=True)

    def on_root_failure(self, event: RootFailure, context: Context) -> None:
        self._check_fields(context)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._check_fields(context, now=True)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        if context.run.backwards or not context.run.discovers:
            self._check_pipeline(context)
            if any(not call.doubtful for call, _ in self._seen):
                self._check_fields(context)

    def _check_pipeline(self, context: Context) -> None:
        if self._pipeline is not None:
            return
        run = context.run
        self.contract = self.contract or next(filter(None, map(declared_contract, run.roots)), None)
        trainer = run.trainer
        shifted = self._labels_are_shifted
        models = [root.module for root in run.roots if hasattr(type(root.module), "runtime_input_fields")]
        self._pipeline = {
            "ownership": pipeline.field_owners(self._adapters or models),
            "source_type": self._source_type or (trainer and trainer.source_type),
            "labels_are_shifted": trainer.labels_are_shifted if shifted is None and trainer else shifted,
        }
        if self.contract is not None:
            run.contract = self.contract
            self.checks = CHECKS
            context.skip("no training step ran", FIELDS)
            pipeline.check_ownership(self.contract, self._pipeline["ownership"], context)
            pipeline.check_shift(self.contract, self._pipeline["labels_are_shifted"], context)
            known = [*(trainer.processors if trainer else ()), *self.more_processors()]
            pipeline.check_revision(self.contract, self._processors or known, context)
        self._note(context)

    def _note(self, context: Context) -> None:
        # The default hook must not replace what one with a contract of its own has recorded.
        if self.contract is not None or context.run.contract is None:
            context.note(
                "contract", {"contract": self.contract, **(self._pipeline or {}), "inputs": self.inputs}
            )

    def _check_fields(self, context: Context, now: bool = False) -> None:
        if self._judged:
            return
        self._judged = True
        self._check_pipeline(context)
        sure = [(call, fields) for call, fields in self._seen if not call.doubtful]
        calls = sure or self._seen[-1:]
        self._seen = []
        for _, fields in calls:
            self.inputs.update({name: kind for name, kind in fields.items() if not self._has(name)})
        self._note(context)
        if self.contract is not None:
            self._judge(self.contract, calls[0][0].root.name if calls else None, context)
            if now:
                context.announce()

    def _has(self, name: str) -> bool:
        return self.inputs.get(name, {"type": "None"})["type"] != "None"

    def _judge(self, contract: Contract, model: str | None, context: Context) -> None:
        missing = [name for name in contract.required_forward_fields if not self._has(name)]
        seen = [name for name in self.inputs if self._has(name)]
        if not contract.required_forward_fields:
            context.skip("the contract requires no field", FIELDS)
        elif not missing:
            context.passed(FIELDS)
        elif not self.inputs:
            reason = (
                "the model's call was not seen; if a compiled function makes it, compile the model instead"
            )
            context.blind(reason, FIELDS)
        elif any(name.startswith(("args.", "batch.")) for name in seen):
            context.blind(f"some inputs have no name, so {', '.join(missing)} may be among them", FIELDS)
        else:
            modalities = [name for name in contract.modality_fields if self._has(name)]
            finding = FIELD_MISSING.finding(
                f"The first training step lacks {self._list_missing(missing, seen)}.\n"
                f"It has: {', '.join(seen) or 'nothing'}. "
                f"Modality fields among them: {', '.join(modalities) or 'none'}.",
                phase="D7",
                owner_fqn=model,
                facts={
                    "missing": missing,
                    "seen": seen,
                    "modality_fields": modalities,
                    "inputs": self.inputs,
                },
                remediation="find where it is lost: in the dataset, the collator, or the call of the model.",
                related_config=["contract.required_forward_fields"],
            )
            context.report(finding, FIELDS)

    def _list_missing(self, missing: Sequence[str], seen: Sequence[str]) -> str:
        others = [
            name for name in seen if self.contract and name not in self.contract.required_forward_fields
        ]
        notes = []
        for name in missing:
            similar = nearest(name, others)
            notes.append(
                name
                + (" (it is None)" if name in self.inputs else f" (is it {similar[0]}?)" if similar else "")
            )
        return ", ".join(notes)
