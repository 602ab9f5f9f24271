from __future__ import annotations

from os.path import commonprefix

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import LoopLog, Update
from hyperhooks.trace.parts import listed, parts_of


@rule(
    "adapter-refrozen",
    Severity.ERROR,
    "the loop runs and logs a loss, but these weights learn nothing.",
    phase="update",
    explains=["no-gradient", "zero-gradient", "frozen-batchnorm-updates", "lr-stuck-at-zero"],
    needs="gradients",
)
def nothing_is_left_to_train(update: Update, log: LoopLog) -> Verdicts:
    """Error. No parameter has a gradient in three updates in a row, since all that the optimizer could train
    is frozen. Something froze the model after the adapter was added, or the adapter was loaded without
    `is_trainable=True`. Check `requires_grad` after the trainer is made.

    It is a warning if other weights train, while an active PEFT adapter is frozen and still zero at the tenth
    update.

    Bad:

        train(model.requires_grad_(False), lambda: model(x.requires_grad_()).sum(), optimizer=optimizer)

    Good:

        train(model, lambda: model(x).sum(), optimizer=optimizer)
    """
    held = update.optimizer.parameters
    models = (
        {parameter.model for parameter in held}
        if update.has_gradients
        else {m for m in log.models if m.called}
    )
    frozen = [parameter for parameter in log.parameters if parameter.is_adapter and parameter.model in models]
    if update.has_gradients:
        if not frozen or any(parameter.trainable for parameter in frozen):
            return
        if update.number < 9 or not frozen[0].readings:  # a short wait may be meant
            yield Wait(
                "the run was too short to tell whether its frozen adapter stays so",
                weights=frozen[:8] * (update.number > 6),
            )
            return
        # A trained adapter may be frozen under a new head. One that is still zero adds nothing.
        if not any(parameter.all_zero and len(parameter.shape) > 1 for parameter in frozen):
            return
        lead = "The adapter is frozen, and still zero"
    else:
        frozen = frozen or [p for p in held if p.model] or [p for p in log.parameters if p.model in models]
        if not frozen or any(parameter.trainable for parameter in (*held, *frozen)):
            yield Skip("the optimizer's parameters are trainable, but had no gradients")
            return
        lead = f"No parameter has a gradient when {update.optimizer} steps, since all that it could train is frozen"
    model = frozen[0].model
    assert model is not None
    parts = parts_of(frozen, beside=set(log.parameters) - set(frozen))
    names = [str(part) for part in parts if part.name] or list(
        dict.fromkeys(model.part_of(p.name) for p in frozen)
    )
    yield found(
        f"{lead}: {listed(names)} of {model.name} ({len(frozen):,} parameters).",
        "freeze the base model before adding the adapter, and load an adapter with is_trainable=True. Check "
        "requires_grad after the trainer is made.",
        owner=".".join(commonprefix([parameter.name.split(".")[:-1] for parameter in frozen])),
        model=model,
        severity=Severity.WARNING if update.has_gradients else Severity.ERROR,
        confirm=1 if update.has_gradients else 3,
        parameters=[parameter.name for parameter in spread(frozen, 40)],
        source=update.optimizer.source,
    )
