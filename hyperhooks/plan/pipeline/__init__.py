"""Balances a pipeline: how many layers each stage gets, and which are recomputed.

plan = plan_pipeline("profile.json", stages=4, micro_batches=16, memory_limit=40_000)
plan.step_time, plan.chunks
export(plan, "megatron").text
"""

from hyperhooks.plan.pipeline.formats import ModuleNames, export
from hyperhooks.plan.pipeline.planner import plan_pipeline
from hyperhooks.plan.pipeline.result import Plan

__all__ = ["ModuleNames", "Plan", "export", "plan_pipeline"]
