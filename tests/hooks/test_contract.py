import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from toys import Towers, batch, check, codes, sgd, train

import hyperhooks
from hyperhooks import Contract, ContractHook, TrainingFault

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")

NEEDS_IMAGES = Contract(["input_ids", "labels", "pixel_values"], modality_fields=["pixel_values", "audio"])


def watch(hook, model=None, loss=lambda model: model(**batch())):
    model = model or Towers()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [hook]) as run:
        train(model, optimizer, 2, loss)
    return run


class Adapter:
    def __init__(self, *fields):
        self.fields = fields

    def runtime_input_fields(self):
        return self.fields


def test_positional_arguments_get_their_names_shapes_and_dtypes():
    run = watch(ContractHook(NEEDS_IMAGES), loss=lambda model: model(*batch().values()))
    assert (codes(run), check(run, "contract-required-fields").status) == ([], "passed")
    inputs = hyperhooks.load(run.path).note("contract")["inputs"]
    assert inputs["pixel_values"] == {"type": "Tensor", "shape": [4, 6], "dtype": "float32"}


@pytest.mark.parametrize("extra", [{}, {"pixel_values": None}])
def test_a_missing_field_is_listed_beside_what_was_seen(extra):
    (finding,) = watch(ContractHook(NEEDS_IMAGES), loss=lambda model: model(**batch(False), **extra)).findings
    assert (finding.code, finding.severity, finding.phase, finding.step) == (
        "required-field-missing",
        "error",
        "D7",
        0,
    )
    assert finding.facts["missing"] == ["pixel_values"]
    assert (finding.facts["seen"], finding.facts["modality_fields"]) == (["input_ids", "labels"], [])
    assert ("it is None" in finding.message) == bool(extra)


@dataclasses.dataclass
class Example:
    input_ids: torch.Tensor
    labels: torch.Tensor
    pixel_values: torch.Tensor | None = None


@pytest.mark.parametrize("pack", [dict, Example])
@pytest.mark.parametrize("images", [False, True])
def test_a_batch_that_is_one_object_is_opened(pack, images):
    class Whole(Towers):
        def forward(self, batch):
            return super().forward(**(batch if isinstance(batch, dict) else vars(batch)))

    run = watch(ContractHook(NEEDS_IMAGES), Whole(), lambda model: model(pack(**batch(images))))
    assert codes(run) == ([] if images else ["required-field-missing"])


@pytest.mark.parametrize("images", [False, True])
def test_calling_forward_directly_is_seen(images):
    run = watch(ContractHook(NEEDS_IMAGES), loss=lambda model: model.forward(**batch(images)))
    assert check(run, "contract-required-fields").status == ("passed" if images else "failed")


def test_a_validation_before_training_is_not_the_first_step():
    model = Towers()
    with hyperhooks.attach(model, hooks=[ContractHook(NEEDS_IMAGES)]) as run:
        model.eval()(**batch(False))
        with torch.no_grad():
            model.train()(**batch(False))
        model(**batch()).backward()
    assert check(run, "contract-required-fields").status == "passed"


def test_inputs_without_names_skip_the_check():
    class Nameless(nn.Linear):
        def forward(self, *inputs):
            return super().forward(inputs[0]).sum()

    run = watch(ContractHook(NEEDS_IMAGES), Nameless(4, 2), lambda model: model(torch.randn(3, 4)))
    assert (codes(run), check(run, "contract-required-fields").status) == ([], "skipped")


def test_strict_stops_before_the_first_forward_runs():
    model = Towers()
    with (
        pytest.raises(TrainingFault, match="pixel_values"),
        hyperhooks.attach(model, hooks=[ContractHook(NEEDS_IMAGES)], strict=True),
    ):
        model(**batch(False))


@pytest.mark.parametrize(
    ("contract", "arguments", "expected"),
    [
        (Contract(runtime_fields=["position_ids", "labels"]), {"adapter": Adapter("position_ids")}, []),
        (Contract(), {"adapter": Adapter("shift_labels")}, ["field-has-two-owners"]),
        (Contract(), {"adapter": [Adapter("cu_seqlens"), Adapter("cu_seqlens")]}, ["field-has-two-owners"]),
        (Contract(runtime_fields=["position_ids"]), {}, ["field-has-no-owner"]),
        (Contract(labels_are_shifted=True), {"labels_are_shifted": False}, ["label-shift-mismatch"]),
        (Contract(labels_are_shifted=False), {"labels_are_shifted": False}, []),
        (Contract(processor_revision_required=True), {}, ["processor-revision-missing"]),
        (
            Contract(processor_revision_required=True),
            {"processors": SimpleNamespace(name_or_path="")},
            ["processor-revision-missing"],
        ),
        (
            Contract(processor_revision_required=True),
            {"processors": [object(), SimpleNamespace(_name_or_path="a/b")]},
            [],
        ),
    ],
)
def test_the_pipeline_is_checked_before_the_first_step(contract, arguments, expected):
    run = watch(ContractHook(contract, **arguments))
    assert [(finding.code, finding.phase) for finding in run.findings] == [(code, "D2") for code in expected]


@pytest.mark.parametrize(("contract", "pipeline"), [(None, True), (True, None)])
def test_an_undeclared_shift_skips_its_check(contract, pipeline):
    run = watch(ContractHook(Contract(labels_are_shifted=contract), labels_are_shifted=pipeline))
    assert check(run, "contract-label-shift").status == "skipped"


def test_owners_source_and_shift_go_into_the_record():
    run = watch(
        ContractHook(Contract(), adapter=Adapter("position_ids"), labels_are_shifted=True, source_type="web")
    )
    note = hyperhooks.load(run.path).note("contract")
    assert (note["source_type"], note["labels_are_shifted"]) == ("web", True)
    assert (note["ownership"]["labels"], note["ownership"]["position_ids"]) == (["framework"], ["Adapter"])


@pytest.mark.parametrize("source", ["attribute", "method", "config"])
def test_the_model_or_the_config_can_give_the_contract(source):
    model, config = Towers(), None
    if source == "config":
        config = {"contract": {"required_forward_fields": "pixel_values"}}
    else:
        model.hyperhooks_contract = NEEDS_IMAGES if source == "attribute" else lambda: NEEDS_IMAGES
    with hyperhooks.attach(config=config) as run:
        train(model, sgd(model), 2, lambda model: model(**batch(False)))
    assert codes(run) == ["required-field-missing"]
