"""Which layers behave differently in train and eval mode."""

from __future__ import annotations

from torch import nn
from torch.nn import Module, RNNBase

from hyperhooks.events import FunctionCall

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def keeps_statistics(module: Module) -> bool:
    return "track_running_stats" in vars(module) and getattr(module, "running_mean", None) is not None


def drops(module: Module) -> bool:
    """Whether it has a rate of dropout above zero, as a dropout layer or an attention layer may."""
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    if isinstance(module, RNNBase) and module.num_layers == 1:
        return False
    return any(type(rate) is float and 0 < rate < 1 and "drop" in key for key, rate in vars(module).items())


def dropout_of(call: FunctionCall) -> tuple[float, bool] | None:
    """The rate and whether it is switched on, if this is a call of a dropout operator."""
    name, args, kwargs = getattr(call.function, "__name__", ""), call.args, call.kwargs
    if name == "scaled_dot_product_attention":
        rate, active = kwargs.get("dropout_p", args[4] if len(args) > 4 else 0), True
    elif name == "multi_head_attention_forward":
        rate, active = args[10] if len(args) > 10 else 0, kwargs.get("training", True)
    elif "dropout" in name:
        rate = kwargs.get("p", args[1] if len(args) > 1 else 0)
        active = kwargs.get("training", kwargs.get("train", args[2] if len(args) > 2 else True))
    else:
        return None
    return (rate, bool(active)) if isinstance(rate, float) and rate > 0 else None
