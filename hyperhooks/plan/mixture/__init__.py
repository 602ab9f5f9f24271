"""Plans a data mixture, and draws it.

plan = plan_mixture("mixture.yaml")
for task in MixtureSampler(plan, seed=0):
    batch = next(loaders[task])
"""

from hyperhooks.plan.mixture.plan import MixturePlan
from hyperhooks.plan.mixture.planner import plan_mixture
from hyperhooks.plan.mixture.sampler import MixtureSampler

__all__ = ["MixturePlan", "MixtureSampler", "plan_mixture"]
