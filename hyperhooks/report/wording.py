"""How counts, lists, numbers and the names of series read."""

from __future__ import annotations

_TITLES = {
    "loss": "Loss",
    "chance_loss": "Chance",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "update_ratio": "Update / weight",
    "loss_scale": "Loss scale",
}


def figure(value: float) -> str:
    return f"{value:,.0f}" if 999 < abs(value) < 1e6 else f"{value:.3g}"


def title_of(series: str) -> str:
    return _TITLES.get(series, series)
