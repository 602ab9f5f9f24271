"""Optimizers, clipping, GradScaler, loaders and the profiler."""

from __future__ import annotations

from typing import Any

import torch

from hyperhooks._torch.lookup import Name, Unavailable, attribute

CLIP_BY_NORM = Name("torch.nn.utils.clip_grad._clip_grads_with_norm_")
NEXT_BATCH = Name("torch.utils.data.dataloader._BaseDataLoaderIter.__next__")
NEW_FETCHER = Name("torch.utils.data._utils.fetch._BaseDatasetFetcher.__init__")
_GLOBAL_STEP_HOOKS = Name("torch.optim.optimizer._global_optimizer_pre_hooks")
_IS_PROFILING = Name("torch.autograd.profiler._is_profiler_enabled")
_PROFILER_ENABLED = Name("torch.autograd._profiler_enabled")

batches_handed_out = attribute("torch.utils.data.dataloader._BaseDataLoaderIter._num_yielded")
requested_samples = attribute("torch.utils.data.RandomSampler._num_samples")
"""None unless the sampler was told how many to draw. The public `num_samples` asks the data set."""
loss_scale_of = attribute("torch.amp.GradScaler._scale", lambda scaler: scaler.scale(torch.ones(())))
"""As a tensor. The public `get_scale` waits for the device."""
_step_hooks = attribute("torch.optim.Optimizer._optimizer_step_pre_hooks", lambda optimizer: None)


def undecorated_cell(decorated: Any) -> Any:
    """The cell in which torch's no-grad decorator keeps the real function."""
    try:
        return decorated.__closure__[decorated.__code__.co_freevars.index("func")]
    except (AttributeError, TypeError, ValueError):
        raise Unavailable("torch.nn.utils.clip_grad._no_grad") from None


def takes_step_hooks(optimizer: Any) -> bool:
    """False for a wrapper that never ran `Optimizer.__init__`."""
    return _step_hooks(optimizer) is not None


def is_last_step_hook(hook: Any, optimizer: Any) -> bool:
    """Whether no other hook runs between this global one and the optimizer's step."""
    try:
        return list(_GLOBAL_STEP_HOOKS.get().values())[-1:] == [hook] and _step_hooks(optimizer) == {}
    except Unavailable:
        return False


def _breaks_graph(step: Any) -> bool:
    names = getattr(getattr(step, "__code__", None), "co_names", ())
    return "graph_break" in names or (step is not None and _breaks_graph(getattr(step, "__wrapped__", None)))


_BREAK_AT_STEP = tuple(
    kind for kind in vars(torch.optim).values() if _breaks_graph(getattr(kind, "step", None))
)


def leave_graph_before_step(optimizer: Any) -> None:
    """Dynamo traces step hooks, and never calls them. A break in one makes it run them all for real.

    That changes no graph if the step itself begins with a break, as that of most of torch's optimizers does.
    """
    if type(optimizer) in _BREAK_AT_STEP:
        torch._dynamo.graph_break()


def is_profiling() -> bool:
    return bool(_IS_PROFILING.get() or _PROFILER_ENABLED.get()())
