// What all charts share, then the series and the error along the depth.
"use strict";
const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
// plotly reads tags and entities in every label.
const asText = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
const figure = (value) => (value && Math.abs(Math.log10(Math.abs(value))) > 3.5 ? value.toExponential(2) : String(+value.toPrecision(4)));
const count = (value) => value.toLocaleString("en-US");

function axis(more) {
  return { gridcolor: color("line"), linecolor: color("line"), zeroline: false, exponentformat: "e", minorloglabels: "none", ...more };
}

function stepAxis(first, last, more) {
  const whole = last - first < 8 ? { dtick: 1 } : {};
  const margin = Math.max(0.5, (last - first) / 50);
  const title = { text: "step", standoff: 4 };
  return axis({ title, tickformat: ",d", range: [first - margin, last + margin], ...whole, ...more });
}

// A log scale where it helps and hides no point. A constant stands on an axis that starts at zero.
function valueScale(values) {
  const finite = values.filter(Number.isFinite);
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  if (low === high && low > 0) return { range: [0, 2 * low] };
  return { type: low > 0 && high > 30 * low ? "log" : "linear", showticklabels: finite.length > 0 };
}

function draw(id, traces, layout, handlers = {}) {
  const chart = element(id);
  const look = {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: color("faint"), size: 11, family: getComputedStyle(document.body).fontFamily },
    hoverlabel: { bgcolor: color("panel"), bordercolor: color("faint"), font: { color: color("text") } },
    modebar: { bgcolor: "transparent", color: color("faint"), activecolor: color("text") },
    hovermode: "closest",
    showlegend: false,
  };
  const config = { displaylogo: false, typesetMath: false, showTips: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]] };
  Plotly.newPlot(chart, traces, { ...look, ...layout }, config);
  for (const [event, handler] of Object.entries(handlers)) chart.on(`plotly_${event}`, handler);
}

// Draws now, and again when the colour scheme or the width changes.
function keepDrawn(id, paint) {
  if (!element(id)) return;
  let width = document.body.clientWidth;
  let pending;
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  addEventListener("resize", () => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    clearTimeout(pending);
    pending = setTimeout(paint, 100);
  });
  paint();
}

// Crosses along the top of a chart, on the hidden axis `yaxis`.
function brokenTrace(spans, yaxis) {
  const x = spans.flatMap(([first, last]) => (first === last ? [first, null] : [first, last, null]));
  return {
    x,
    y: x.map((step) => (step === null ? null : 0.95)),
    yaxis,
    mode: "lines+markers",
    line: { color: color("error"), width: 3 },
    marker: { color: color("error"), symbol: "x", size: 8 },
    hovertemplate: "step %{x:,d}: NaN or inf<extra></extra>",
    meta: "broken",
  };
}
const overlayAxis = (overlaying) => ({ overlaying, range: [0, 1], visible: false, fixedrange: true });

function lineTrace(x, y, more) {
  const line = { color: color("accent"), width: 1.5 };
  const mode = x.length <= 60 ? "lines+markers" : "lines";
  return { x, y, mode, line, marker: { size: 5 }, hovertemplate: "step %{x:,d}: %{y:.4~g}<extra></extra>", ...more };
}

function findingTrace(span) {
  // Findings come gravest first, and a label needs room.
  const labelled = [];
  const room = (span * 170) / element("curves").clientWidth;
  const labels = data.findings.map(({ step, code }) => {
    if (labelled.some((other) => Math.abs(other - step) <= room)) return "";
    labelled.push(step);
    return asText(code);
  });
  const marks = data.findings.map((finding, index) => ({ ...finding, label: labels[index] })).reverse();
  const colors = marks.map((mark) => color(mark.severity));
  const middle = data.curves[0].lines[0].x[0] + span / 2;
  return {
    x: marks.map((mark) => mark.step),
    y: marks.map(() => 0.5),
    yaxis: "y",
    mode: "markers+text",
    text: marks.map((mark) => mark.label),
    textposition: marks.map((mark) => (mark.step > middle ? "top left" : "top right")),
    textfont: { color: colors },
    marker: { color: colors, symbol: "triangle-down", size: 12 },
    hovertext: marks.map((mark) => asText(`step ${count(mark.step)}: ${mark.code} ${mark.owner}`)),
    hoverinfo: "text",
    customdata: marks.map((mark) => mark.anchor),
    cliponaxis: false,
    meta: "findings",
  };
}

function showFinding({ points }) {
  const card = typeof points[0].customdata === "string" && element(points[0].customdata);
  if (!card) return;
  card.closest("details")?.setAttribute("open", "");
  location.hash = card.id;
  card.scrollIntoView();
}

function drawCurves() {
  const ends = data.curves.flatMap(({ lines: [{ x }] }) => [x[0], x.at(-1)]);
  const steps = [...ends, ...data.findings.map((finding) => finding.step)];
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const share = 0.95 / data.curves.length;
  const traces = [findingTrace(last - first)];
  const layout = {
    height: 80 + 150 * data.curves.length,
    margin: { l: 56, r: 10, t: 34, b: 40 },
    xaxis: stepAxis(first, last, { anchor: `y${2 * data.curves.length}` }),
    yaxis: { domain: [0.95, 1], range: [0, 1], visible: false, fixedrange: true },
    annotations: [],
    shapes: data.findings.slice(0, 60).map(({ step, severity }) => ({
      type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 0.96, layer: "below",
      line: { color: color(severity), width: 1, dash: "dot" },
    })),
  };
  data.curves.forEach((curve, index) => {
    const [own, overlay] = [2 * index + 2, 2 * index + 3];
    const domain = [Math.max(0, 0.95 - share * (index + 1)), 0.95 - share * (index + 0.2)];
    layout[`yaxis${own}`] = axis({ domain, ...valueScale(curve.lines.flatMap(({ y }) => y)), nticks: 5 });
    layout.annotations.push({
      text: curve.title, xref: "paper", yref: "paper", x: 0, y: domain[1], xanchor: "left", yanchor: "bottom",
      showarrow: false, bgcolor: color("panel"), font: { color: color("text"), size: 12 },
    });
    layout[`yaxis${overlay}`] = overlayAxis(`y${own}`);
    curve.lines.forEach(({ x, y }, place) => {
      traces.push(lineTrace(x, y, { yaxis: `y${own}`, opacity: place ? 0.35 : 1, meta: curve.title }));
    });
    traces.push(brokenTrace(curve.broken, `y${overlay}`));
  });
  draw("curves", traces, layout, { click: showFinding });
}

function drawDepth() {
  // A log scale has no place for no error, or for one that cannot be measured. Each gets a line of its own.
  const powers = data.depth.flatMap((point) => [point.error, point.limit]).filter(Boolean).map(Math.log10);
  const low = Math.floor(Math.min(-6, ...powers));
  const high = Math.ceil(Math.max(0, ...powers));
  const stride = Math.ceil((high - low) / 8);
  const height = ({ error }) => (error === null ? high + stride : error ? Math.log10(error) : low - stride);
  const ticks = [[low - stride, "identical"]];
  for (let power = high; power >= low; power -= stride) ticks.push([power, `1e${power}`]);
  if (data.depth.some((point) => point.error === null)) ticks.push([high + stride, "no match"]);

  const x = data.depth.map((_, index) => index);
  const tones = { identical: "zero", drift: "accent", first: "error", follows: "warning" };
  const colors = Object.fromEntries(Object.entries(tones).map(([status, tone]) => [status, color(tone)]));
  const limits = data.depth.map(({ limit }) => (limit ? Math.log10(limit) : null));
  const traces = [
    { x, y: limits, mode: "markers", marker: { symbol: "line-ew-open", color: color("faint"), size: 5 }, hoverinfo: "skip" },
    {
      x, y: data.depth.map(height), mode: "markers", hoverinfo: "none", meta: "errors",
      marker: { color: data.depth.map((point) => colors[point.status]), size: data.depth.map((point) => (point.status === "first" ? 12 : 6)), line: { width: 0 } },
    },
  ];
  const first = data.depth.findIndex((point) => point.status === "first");
  const annotations = first < 0 ? [] : [{
    x: first, y: height(data.depth[first]), text: "first divergence", ax: first < x.length / 4 ? 70 : -70, ay: -24,
    arrowcolor: color("error"), standoff: 7, font: { color: color("error"), size: 12 }, bgcolor: color("panel"),
  }];
  const phases = Object.entries({ param: "weights", output: "forward", grad_output: "backward", grad: "gradients" })
    .map(([kind, name]) => [data.depth.findIndex((point) => point.kind === kind), `${name} →`])
    .filter(([start]) => start >= 0);
  const layout = {
    height: 340,
    margin: { l: 66, r: 10, t: 24, b: 30 },
    xaxis: axis({ range: [-1 - x.length / 50, 1.02 * x.length], tickvals: phases.map(([start]) => start), ticktext: phases.map(([, name]) => name) }),
    yaxis: axis({ tickvals: ticks.map(([value]) => value), ticktext: ticks.map(([, text]) => text), range: [low - 1.6 * stride, high + 1.6 * stride] }),
    annotations,
  };
  const tell = (index) => {
    const { label, error, limit } = data.depth[index];
    const size = error === null ? "the shapes or NaN counts differ" : error ? `error ${figure(error)}` : "identical";
    element("depth-readout").textContent = `${label}: ${size}${limit ? `, tolerance ${figure(limit)} (the dashes)` : ""}`;
  };
  const pointed = ({ points }) => tell(points[0].x);
  draw("depth", traces, layout, { hover: pointed, click: pointed });
  if (first >= 0) tell(first);
}

keepDrawn("depth", drawDepth);
keepDrawn("curves", drawCurves);
