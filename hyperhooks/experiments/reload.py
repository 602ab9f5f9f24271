"""Save and load: the state dict must hold all that training has changed and the outputs depend on."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from hyperhooks._torch.modules import buffer_table, non_persistent_buffers
from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import Op
from hyperhooks.experiments.lab.laboratory import Lab
from hyperhooks.experiments.lab.narrowing import at, first_difference
from hyperhooks.experiments.lab.numbers import sample
from hyperhooks.experiments.lab.replay import Run
from hyperhooks.experiments.lab.state import Slot
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

STATE_NOT_SAVED = Code(
    "state-not-saved",
    Severity.ERROR,
    "a model that is loaded from the state dict starts without it, and so gives other outputs.",
)
_MOST_TRIED = 12


def run(lab: Lab, tape: Tape) -> list[Finding]:
    base = Baseline.of(lab, tape)
    lab.reset()
    # A sharded model's state dict may need all ranks, so its persistent buffers stand for it.
    saved = [model.state_dict() for model in lab.whole_models if not lab.is_sharded]
    held = {_address(item) for state in saved for item in state.values()}
    for part in lab.parts if lab.is_sharded else ():
        held |= {
            _address(it) for key, it in buffer_table(part).items() if key not in non_persistent_buffers(part)
        }
    slots = [slot for slot in lab.state.differences(lab.start) if _is_missing(base, slot, held)]
    found = (_read_by_model(base, slots) or _read_by_loop(base, slots)) if slots else None
    findings = [_finding(lab, *found)] if found else []
    return findings if lab.is_sharded else findings + _missing_weights(base, held)


def _reloaded(base: Baseline, slots: list[Slot], forgotten: list[Slot]) -> Run:
    """As if the state dict were loaded into a model whose `forgotten` attributes are untrained."""
    lab = base.lab

    def reload() -> None:
        lab.state.put(slots)
        saved = {model: model.state_dict() for model in lab.whole_models if not lab.is_sharded}
        lab.start.put(forgotten)
        for model, state in saved.items():  # for `set_extra_state` and load hooks. The weights stay put.
            model.load_state_dict(state, strict=False)

    return lab.run(base.tape, base.conditions, keep=base.keys, note=sample, prepare=reload)


def _read_by_model(base: Baseline, slots: list[Slot]) -> tuple[Slot, Op | None] | None:
    state, trained = base.lab.state, _reloaded(base, slots, [])

    def matters(forgotten: list[Slot]) -> bool:
        try:
            return base.any_moved(_reloaded(base, slots, forgotten), since=trained)
        except (TypeError, AttributeError):  # it was None or absent
            return len(forgotten) == 1

    if not matters(slots):
        return None
    # A cache is rebuilt once its whole module is as it was, so modules are tried before attributes.
    owners = list(dict.fromkeys(state.owner(slot)[0] for slot in slots))[:_MOST_TRIED]
    group = next(
        filter(matters, ([it for it in slots if state.owner(it)[0] is own] for own in owners)), slots
    )
    group = sorted(group, key=lambda slot: not state.tensors(slot))
    slot = next((slot for slot in group[:_MOST_TRIED] if matters([slot])), group[0])
    return slot, first_difference(trained, _reloaded(base, slots, group), 10 * base.noise)


def _read_by_loop(base: Baseline, slots: list[Slot]) -> tuple[Slot, Op | None] | None:
    """A replay has the loop's own operands as constants, so there the graph decides: it feeds a layer."""
    for slot in slots:
        own = [id(tensor) for tensor in base.lab.state.tensors(slot) if tensor.dim()]
        for value in sorted(base.inside, key=lambda value: value.op.number if value.op else 0):
            if any(item.original and id(item.original()) in own for item in value.inputs):
                return slot, value.op
    return None


def _finding(lab: Lab, slot: Slot, op: Op | None) -> Finding:
    module, key = lab.state.owner(slot)
    name = lab.names.of_attribute(module, key)
    return STATE_NOT_SAVED.finding(
        f"Training has changed `{name}` of {type(module).__name__}, and the outputs depend on it, but the "
        "state dict does not hold it." + (f"\nIt is first read by {op}." if op else ""),
        severity=Severity.ERROR if lab.state.tensors(slot) else Severity.WARNING,
        remediation="make it a persistent buffer with `register_buffer`, or save it with `get_extra_state`.",
        **{**(at(op) if op else {}), "owner_fqn": name},
    )


def _address(item: Any) -> int:
    is_plain = type(item) in (Tensor, Parameter) and not item.is_sparse
    return int(item.untyped_storage().data_ptr()) if is_plain else id(item)


def _is_missing(base: Baseline, slot: Slot, held: set[int]) -> bool:
    """What is put there anew for each sample, such as an RNN's state, belongs to the batch."""
    tensors, first = base.lab.state.tensors(slot), base.lab.start.tensors(slot)
    written_by_pass = base.tape.after.differences(base.tape.before)
    is_replaced = [*map(id, tensors)] != [*map(id, first)] or slot in written_by_pass
    if is_replaced and any(base.has_rows(tensor) for tensor in tensors):
        return False
    return not (tensors and all(_address(tensor) in held for tensor in tensors))


def _missing_weights(base: Baseline, held: set[int]) -> list[Finding]:
    """Those that an override of `state_dict` leaves out. It may also rename or merge, so the sizes count."""
    trained = {id(value.data) for value in base.graph.path if value.is_weight and value.needs_grad}
    for model in base.lab.whole_models:
        weights = {name: weight for name, weight in model.named_parameters() if id(weight) in trained}
        size = sum(item.numel() for item in model.state_dict().values() if isinstance(item, Tensor))
        missing = [name for name, weight in weights.items() if _address(weight) not in held]
        if missing and size < sum(weight.numel() for weight in weights.values()):
            message = (
                f"`{missing[0]}` is trained, but the state dict of {type(model).__name__} leaves it out."
            )
            return [STATE_NOT_SAVED.finding(message, owner_fqn=missing[0], remediation="keep it there.")]
    return []
