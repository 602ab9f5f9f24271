"""Remembers which cell first made a non-finite value, in case it reaches the gradients."""

from __future__ import annotations

from dataclasses import dataclass

from hyperhooks.findings import Finding, Severity

_WHY = "the update writes NaN into the weights, and nothing is learnt after that."


@dataclass
class Origin:
    """A mask's infinities are harmless, so nothing here is a fault until a gradient is bad."""

    bad_input: bool = False
    bad_weight: str | None = None
    first_nan: str | None = None
    first_inf: str | None = None
    output_is_bad: bool = False
    last_sound_gradient: str | None = None
    gradient_is_bad: bool = False

    def cell_returned(self, name: str, nan: int, inf: int) -> None:
        if nan and self.first_nan is None:
            self.first_nan = name
        if inf and self.first_inf is None:
            self.first_inf = name
        self.output_is_bad |= bool(nan or inf) and not name

    def gradient_arrived(self, name: str, is_bad: bool) -> None:
        self.gradient_is_bad |= is_bad
        # Cells that share an output hear its gradient together, and the innermost made it.
        is_parent = self.last_sound_gradient is not None and self.last_sound_gradient.startswith(
            f"{name}." if name else ""
        )
        if not self.gradient_is_bad and not is_parent:
            self.last_sound_gradient = name

    def finding(self, parameters: list[str]) -> Finding:
        code, phase = "nan-in-forward", "forward"
        owner = self.first_inf if self.first_nan is None else self.first_nan
        if self.output_is_bad and self.bad_input:
            code, owner, cause = "nonfinite-input", None, "The network's input already had NaN in it."
        elif self.output_is_bad and self.bad_weight is not None:
            owner, cause = self.bad_weight, f"The weight {self.bad_weight} was not finite before this step."
        elif self.output_is_bad:
            cause = f"{owner or 'The network'} is the first cell whose output is not finite."
        elif self.last_sound_gradient is None:
            code, phase, owner = "nonfinite-gradient", "backward", None
            cause = "The network's output was finite and its gradient was not, so the cause is in the loss."
        else:
            code, phase, owner = "nan-in-backward", "backward", self.last_sound_gradient
            cause = f"{owner or 'The network'} is the last cell whose output's gradient was finite."
        return Finding(
            code,
            Severity.ERROR,
            f"{cause}\nNaN or infinity is in the gradients of {', '.join(parameters[:4])}"
            + (f" and {len(parameters) - 4} more." if parameters[4:] else "."),
            phase=phase,
            owner_fqn=owner or None,
            facts={"parameters": parameters[:20]},
            why_unsafe=_WHY,
            remediation="look there for a log, root or division at zero, or for an overflow.",
            explains=("nan-in-forward", "nan-in-backward", "nonfinite-gradient", "nonfinite-input"),
        )
