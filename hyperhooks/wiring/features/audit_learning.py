"""The default checks of the optimizer, of gradient flow, and of train and eval mode."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.hooks.audit.flow.tied import TiedCheck
from hyperhooks.hooks.audit.flow.unreached import UnreachedCheck
from hyperhooks.hooks.audit.flow.unregistered import UnregisteredCheck
from hyperhooks.hooks.audit.flow.zero_gradient import ZeroGradientCheck
from hyperhooks.hooks.audit.mode.dropout import DropoutCheck
from hyperhooks.hooks.audit.mode.evaluation_in_train import EvaluationInTrainCheck
from hyperhooks.hooks.audit.mode.frozen_statistics import FrozenStatisticsCheck
from hyperhooks.hooks.audit.mode.train_in_eval import TrainInEvalCheck
from hyperhooks.hooks.audit.optimizer.clipping import ClipCheck
from hyperhooks.hooks.audit.optimizer.coverage import CoverageCheck
from hyperhooks.hooks.audit.optimizer.rate import RateCheck
from hyperhooks.hooks.audit.optimizer.refrozen import RefrozenCheck
from hyperhooks.hooks.audit.optimizer.rounding import RoundingCheck
from hyperhooks.hooks.audit.optimizer.scaler import ScalerCheck
from hyperhooks.hooks.audit.optimizer.step import StepCheck
from hyperhooks.hooks.audit.optimizer.unscaling import UnscalingCheck
from hyperhooks.hooks.audit.optimizer.wiped import WipedCheck
from hyperhooks.hooks.audit.optimizer.zero_grad import ZeroGradCheck
from hyperhooks.wiring.features import Setup

# At the end of a run they report in this order, so causes come before their symptoms.
CHECKS = (
    UnregisteredCheck,
    CoverageCheck,
    StepCheck,
    ZeroGradCheck,
    WipedCheck,
    RefrozenCheck,
    RateCheck,
    ClipCheck,
    ScalerCheck,
    UnscalingCheck,
    RoundingCheck,
    UnreachedCheck,
    ZeroGradientCheck,
    TiedCheck,
    TrainInEvalCheck,
    FrozenStatisticsCheck,
    DropoutCheck,
    EvaluationInTrainCheck,
)


def hooks(setup: Setup) -> list[Hook]:
    return [check() for check in CHECKS] if setup.defaults else []
