"""A pipeline plan as SVG: each stage's work over one step, and its memory below that."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from hyperhooks.plan.pipeline.result import Plan
from hyperhooks.plan.pipeline.schedules import Block, Phase
from hyperhooks.plan.pipeline.simulator import HELD
from hyperhooks.report.pipeline import figure, heading

LEFT, RIGHT, TOP, BOTTOM = 64, 110, 72, 36
WORK, MEMORY, ROW = 20, 30, 62
PHASES = {
    Phase.FORWARD: ("forward", "#5b9bd5"),
    Phase.BACKWARD: ("backward", "#f0a04b"),
    Phase.INPUT_GRADIENT: ("input gradient", "#f3c969"),
    Phase.WEIGHT_GRADIENT: ("weight gradient", "#79b879"),
}
STYLE = (
    "text{font:11px sans-serif;fill:#222}.title{font-size:14px;font-weight:bold}.mid{text-anchor:middle}"
    ".work rect{stroke:#fff;stroke-width:.5}.work text{font-size:9px;text-anchor:middle}"
    ".memory{fill:#c9c3dd}.limit{stroke:#c0392b;stroke-dasharray:4 3}.tick{stroke:#ddd}"
)
Span = tuple[Block, float, float]


def timeline_svg(plan: Plan) -> str:
    return "\n".join(_Timeline(plan).lines()) + "\n"


class _Timeline:
    def __init__(self, plan: Plan) -> None:
        assert plan.split is not None and plan.step_time is not None
        self.plan, problem = plan, plan.problem
        self.step_time, self.peaks = plan.step_time or 1.0, plan.peak_memory
        self.resting, self.activations = problem.resting_memory(plan.split), problem.activations(plan.split)
        self.spans: list[list[Span]] = [[] for _ in problem.stage_cells]
        for span in problem.simulator.timeline(problem.durations(plan.split)):
            self.spans[plan.schedule.stage_of(span[0].cell)].append(span)
        self.width = min(max(1000, 14 * len(self.spans[0])), 6000)
        self.limit = (
            problem.limit if problem.limit <= 3 * max(self.peaks) else None
        )  # a far one would flatten all
        self.top_memory = max(*self.peaks, self.limit or 0) or 1.0

    def x(self, time: float) -> float:
        return round(LEFT + self.width * time / self.step_time, 2)

    def lines(self) -> Iterator[str]:
        width, height = LEFT + self.width + RIGHT, TOP + ROW * len(self.spans) + BOTTOM
        title = escape(f"{heading(self.plan)}: step time {figure(self.plan.step_time)}")
        size = f'width="{width}" height="{height}"'
        yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}">'
        yield f'<title>{title}</title><style>{STYLE}</style><rect {size} fill="#fff"/>'
        yield f'<text class="title" x="{LEFT}" y="24">{title}</text>'
        yield from self._legend()
        for tenth in range(11):
            time = self.step_time * tenth / 10
            yield f'<path class="tick" d="M{self.x(time)} {TOP - 6}V{height - BOTTOM}"/>'
            yield f'<text class="mid" x="{self.x(time)}" y="{height - BOTTOM + 16}">{figure(time)}</text>'
        for stage in range(len(self.spans)):
            yield f'<g transform="translate(0 {TOP + ROW * stage})"><text x="8" y="14">stage {stage}</text>'
            yield from self._work(stage)
            yield from self._memory(stage)
            yield "</g>"
        yield "</svg>"

    def _legend(self) -> Iterator[str]:
        used = sorted({block.phase for spans in self.spans for block, *_ in spans})
        keys = [*(PHASES[phase] for phase in used), ("memory", "#c9c3dd")]
        for index, (name, colour) in enumerate(keys):
            x = LEFT + 115 * index
            yield f'<rect x="{x}" y="38" width="12" height="12" fill="{colour}"/>'
            yield f'<text x="{x + 16}" y="48">{name}</text>'
        hints = ["Numbers are micro-batches."]
        hints += ["Later chunks are paler."] * (self.plan.schedule.interleave > 1)
        hints += ["The dashed line is the memory limit."] * (self.limit is not None)
        yield f'<text x="{LEFT + 115 * len(keys)}" y="48">{" ".join(hints)}</text>'

    def _work(self, stage: int) -> Iterator[str]:
        cells = self.plan.problem.stage_cells[stage]
        yield '<g class="work">'
        for block, start, end in self.spans[stage]:
            x, width = self.x(start), round(self.x(end) - self.x(start), 2)
            opacity = 1 - 0.6 * cells.index(block.cell) / max(len(cells) - 1, 1)
            fill = f'fill="{PHASES[block.phase][1]}" fill-opacity="{opacity:.2f}"'
            yield f'<rect x="{x}" width="{width}" height="{WORK}" {fill}/>'
            if width > 5.5 * len(str(block.micro_batch)) + 1:
                yield f'<text x="{x + width / 2:.1f}" y="13">{block.micro_batch}</text>'
        yield "</g>"

    def _memory(self, stage: int) -> Iterator[str]:
        floor = WORK + 3 + MEMORY

        def y(megabytes: float) -> float:
            return round(floor - MEMORY * megabytes / self.top_memory, 1)

        held = self.resting[stage]
        outline = [f"M{LEFT} {floor}V{y(held)}"]
        for block, start, end in self.spans[stage]:
            held += HELD[block.phase] * self.activations[block.cell]
            outline.append(f"H{self.x(start if block.phase is Phase.FORWARD else end)}V{y(held)}")
        right = LEFT + self.width
        yield f'<path class="memory" d="{"".join(outline)}H{right}V{floor}Z"/>'
        if self.limit is not None:
            yield f'<path class="limit" d="M{LEFT} {y(self.limit)}H{right}"/>'
        yield f'<text x="{right + 6}" y="{floor - 10}">peak {figure(self.peaks[stage])} MB</text>'
