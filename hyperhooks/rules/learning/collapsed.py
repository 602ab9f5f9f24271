import numpy as np

from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import LoopLog, Op, Trace
from hyperhooks.trace.ops import MATRIX_LAYERS, RESHAPES
from hyperhooks.trace.units import RECTIFIERS, SQUASHERS

_ON_THE_WAY = (
    RESHAPES | RECTIFIERS | SQUASHERS | {"normalize", "detach", "batch_norm", "layer_norm", "getitem"}
)
_ON_THE_WAY |= {"chunk", "split", "div", "T", "t", "transpose"}
_FEWEST_ROWS, _FEWEST_COLUMNS = 8, 4
_SHRUNK, _SHRUNK_AMONG_PAIRS = 0.15, 0.05
"""Mining the hardest pairs draws embeddings together at first, also in a correct run."""
_HALVED, _PARALLEL = 0.5, 0.15
"""The second is the spread of directions whose cosines are near 0.98."""


@rule("representations-collapsed", "warning", gives_way=True)
def all_samples_get_one_embedding(trace: Trace, log: LoopLog) -> Verdict:
    """Warning. The loss compares two embeddings, and on both sides the samples of a batch now differ less
    than 15% as much as at the start, in direction or in size. Half as much will do if they all point one way.
    Where each sample is held against all others, it takes 5%. It is looked for after about 100 passes, and in
    later spot audits.

    Why it matters: the loss is low because every input gives the same output, which is of no use.

    Fix: give the loss something that keeps samples apart: negatives, a variance term, or a predictor with a
    stop-gradient on the other branch.

    Bad:

        train(mlp, lambda: F.mse_loss(mlp(x), mlp(x + torch.randn_like(x))), steps=120)

    Good:

        teacher = copy.deepcopy(mlp).requires_grad_(False)
        train(mlp, lambda: F.mse_loss(mlp(x + torch.randn_like(x)), teacher(x)), steps=120)
    """
    comparisons, first = _comparisons(trace), _comparisons(log.first_trace)
    if not comparisons:
        return Skip("the loss compares no embeddings")
    if trace is log.first_trace:
        return Skip("the run was too short to tell whether embeddings collapse")
    pairs = [(op, first[key]) for key, op in comparisons.items() if key in first]
    if not pairs or log.first_trace is None:
        return Skip("the first traced pass did not compare the same embeddings")
    for op, at_first in pairs:
        left = max(map(_spread_left, _sides(op), _sides(at_first)))
        limit = _HALVED if all(_spreads(rows)[1] < _PARALLEL for rows in _sides(op)) else _SHRUNK
        if left < (_SHRUNK_AMONG_PAIRS if _is_all_pairs(op) else limit):
            message = f"The embeddings that meet in {op} are nearly the same for every sample."
            message += f"\nThey differ {left:.1%} as much as at step {log.first_trace.step}."
            if all(item.needs_grad for item in op.inputs[:2]):
                message += " Both sides get a gradient, so nothing holds either in place."
            return found(message, at=op, model=trace.model_of(op), spread_left=left)
    return None


def _comparisons(trace: Trace | None) -> dict[object, Op]:
    return {
        (op.name, op.site.line, op.inputs[0].shape[1:]): op
        for op in (trace.loss_ops if trace else ())
        if op.operands
        and (_is_all_pairs(op) or (op.name not in MATRIX_LAYERS and op.inputs[0].shape == op.inputs[1].shape))
        and len(_sides(op)[0]) >= _FEWEST_ROWS
        and _sides(op)[0].shape[1] >= _FEWEST_COLUMNS
        and all(
            not item.needs_grad or item.producer(_ON_THE_WAY).name in MATRIX_LAYERS for item in op.inputs[:2]
        )
    }


def _is_all_pairs(op: Op) -> bool:
    """Whether it holds each sample of a batch against each other one."""
    is_square = len(op.shape) > 1 and op.shape[0] == op.shape[1] and all(i.needs_grad for i in op.inputs[:2])
    return is_square and (op.name in ("cdist", "matmul", "mm") or op.inputs[0].shape != op.inputs[1].shape)


def _sides(op: Op) -> tuple[np.ndarray, ...]:
    """The operands whose rows are samples. Among all pairs, the other is transposed or has one row."""
    return (op.operands[len(op.operands[0]) == 1],) if _is_all_pairs(op) else op.operands


def _spreads(rows: np.ndarray) -> np.ndarray:
    """Across samples: of the rows as they are, and of their directions."""
    directions = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)
    return np.sqrt([rows.var(0).sum(), directions.var(0).sum()])


def _spread_left(now: np.ndarray, then: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(_spreads(now) / _spreads(then), nan=1).min())
