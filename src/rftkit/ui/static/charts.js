// Charts, drawn by uPlot.

import { axisFor, tickLabel } from "./axis.js";
import { fill, h, number } from "./dom.js";

// These read well on both backgrounds.
const COLOURS = [
  "#3b7ddd",
  "#e8832a",
  "#23a67a",
  "#c559c9",
  "#e0525e",
  "#21a9c4",
  "#a08a1e",
  "#8a8f9c",
];
const FONT = "11px system-ui, sans-serif";

export const colour = (index) => COLOURS[index % COLOURS.length];
export const swatch = (fill) => h("i.swatch", { style: { "--colour": fill } });

const plots = new Map();
const sizes = new ResizeObserver((entries) => {
  for (const {
    target,
    contentRect: { width, height },
  } of entries) {
    const entry = plots.get(target);
    if (!entry || !width) continue;
    if (entry.plot) entry.plot.setSize({ width, height });
    else entry.plot = entry.create(width, height);
  }
});

export function clearCharts() {
  for (const { plot } of plots.values()) plot?.destroy();
  plots.clear();
  sizes.disconnect();
}

function repaint() {
  for (const { plot } of plots.values()) plot?.redraw(true, true);
}
addEventListener("theme", repaint);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", repaint);

const STEPS = {
  name: (step) => `Step ${step}`,
  by: "step",
  format: number,
  incrs: [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]),
};
const MARKS = {
  warm: { colour: "#8a8f9c", label: "warm start" },
  back: { colour: "#e0525e", label: "went back" },
  taught: { colour: "#c559c9", label: "taught a lesson" },
};
const isDrawn = ([, value]) => Number.isFinite(value);

/**
 * A figure, or null if there is nothing to show.
 *
 * `series` each have a `label`, a `colour` and `points` of [step, value], and may be `dashed`,
 * `unjoined` or `ringed`. `marks` each have a `kind`, a `step` and a `text`. `x` replaces the
 * axis of steps.
 * `open(step)` follows a click, and `zoom(from, to)` a drag.
 */
export function chart({ title, note, series, marks = [], named, ...options }) {
  const shows = options.bars ? ([, value]) => value > 0 : isDrawn;
  const present = series.filter(({ points }) => points.some(shows));
  if (!present.length) return null;
  const xs = [...new Set(present.flatMap(({ points }) => points.map(([step]) => step)))];
  xs.sort((a, b) => a - b);
  const [from = xs[0], to = xs.at(-1)] = options.range ?? [];
  const inView = marks.filter(({ kind, step }) => step >= from && (step <= to || kind === "warm"));
  const key = (each, kind = "") => h(`span.${kind}`, swatch(each.colour), each.label);
  const kinds = [...new Set(inView.map(({ kind }) => kind))];
  const keys = [
    ...(named || options.bars || present.length > 1 ? present : []).map((each) =>
      key(each, ["dashed", "ringed"].find((style) => each[style])),
    ),
    ...kinds.map((kind) => key(MARKS[kind], kind)),
  ];
  const heading = h("h3", title);
  return h(
    "figure.panel.chart",
    h("figcaption", heading, h("span.muted", note)),
    plot(heading.textContent, present, xs, { ...options, from, to, marks: inView }),
    keys.length > 0 && h("div.legend", keys),
  );
}

function plot(title, series, xs, { from, to, marks, x = STEPS, format, open, zoom, ...style }) {
  const values = series.map(({ points }) => {
    const byStep = new Map(points.filter(isDrawn));
    return xs.map((step) => byStep.get(step) ?? null);
  });
  const heights = style.bars ? stacked(values) : values;
  const isInView = (value, at) => value !== null && xs[at] >= from && xs[at] <= to;
  const visible = heights.flatMap((each) => each.filter(isInView));
  // `around` is a range to show at least, so that noise does not look like a swing.
  const around = style.bars ? [0] : (style.around ?? []);
  const y = axisFor([...visible, ...around], style.whole);
  const labels = y.ticks.map((tick) => (format ?? tickLabel)(tick));
  const place = (value) => (value === null ? null : Math.max(-99, Math.min(99, y.place(value))));
  const places = heights.map((each) => each.map(place));
  const layers = style.bars ? bars(series, places) : lines(series, places, style);
  const tip = h("div.tip", { hidden: true, role: "status" });
  const name = `${title}, by ${x.by}`;
  const box = h("div.plot.stop", { tabindex: 0, role: "group", "aria-label": name });
  let index = null;

  function point(u) {
    index = u.cursor.idx;
    tip.hidden = index === null;
    if (tip.hidden) return;
    const line = (each, n) =>
      values[n][index] !== null &&
      h(
        "div",
        swatch(each.colour),
        h("span", each.label),
        h("b", (format ?? number)(values[n][index])),
      );
    const said = marks.filter(({ step }) => step === xs[index]);
    const notes = said.map(({ text }) => h("div.muted", text));
    fill(tip, h("strong", x.name(xs[index])), series.map(line), notes);
    const left = u.valToPos(xs[index], "x");
    const room = u.over.clientWidth - tip.offsetWidth;
    tip.style.left = `${left + 12 < room ? left + 12 : Math.max(-40, left - 12 - tip.offsetWidth)}px`;
  }

  function create(width, height) {
    const ink = (property) => () => getComputedStyle(box)[property];
    const grid = { stroke: ink("borderTopColor"), width: 1 };
    const axis = { stroke: ink("color"), font: FONT, ticks: { show: false }, gap: 6 };
    const margin = style.bars || from >= to ? 0.6 : 0;
    const widest = Math.max(...labels.map((label) => label.length));
    const settings = {
      width,
      height,
      padding: [8, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 } },
      scales: {
        x: { time: false, range: () => [from - margin, to + margin] },
        y: { range: () => [style.bars ? 0 : -0.04, 1.04] },
      },
      axes: [
        {
          ...axis,
          size: 24,
          grid: { show: false },
          values: (_, splits) => splits.map((value) => x.format(value)),
          ...(x.incrs ? { incrs: x.incrs } : { space: 64 }),
        },
        {
          ...axis,
          size: Math.max(52, 12 + 7 * widest),
          grid,
          splits: () => y.ticks.map(y.place),
          values: () => labels,
        },
      ],
      series: [{}, ...layers.map(([look]) => look)],
      hooks: {
        drawAxes: [(u) => marks.forEach((mark) => drawMark(u, mark))],
        setCursor: [point],
        setSelect: [selected],
      },
    };
    const u = new uPlot(settings, [xs, ...layers.map(([, data]) => data)], box);
    u.over.append(tip);
    u.over.onclick = () => index !== null && open?.(xs[index]);
    return u;
  }

  function selected(u) {
    const { left, width } = u.select;
    const [first, last] = [left, left + width].map((at) => Math.round(u.posToVal(at, "x")));
    u.setSelect({ width: 0, height: 0 }, false);
    if (last > first) zoom?.(first, last);
  }

  function moveTo(wanted) {
    const u = plots.get(box)?.plot;
    const step = xs[Math.max(0, Math.min(xs.length - 1, wanted))];
    u?.setCursor({ left: wanted === null ? -10 : Math.max(0, u.valToPos(step, "x")), top: 10 });
  }
  box.onblur = () => moveTo(null);
  box.onkeydown = (event) => {
    const last = xs.length - 1;
    const moves = {
      ArrowLeft: (index ?? last + 1) - 1,
      ArrowRight: (index ?? -1) + 1,
      Home: 0,
      End: last,
    };
    if (event.key === "Enter" && index !== null) open?.(xs[index]);
    if (!Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    moveTo(moves[event.key]);
  };
  plots.set(box, { create });
  sizes.observe(box);
  return box;
}

/** A band over the warm start, a line where the run went back, or a triangle under a lesson. */
function drawMark(u, { kind, step }) {
  const { ctx } = u;
  const { left, top, width, height } = u.bbox;
  const at = Math.min(u.valToPos(step, "x", true), left + width);
  const pixel = uPlot.pxRatio;
  ctx.save();
  ctx.fillStyle = MARKS[kind].colour;
  if (kind === "taught") {
    ctx.beginPath();
    ctx.moveTo(at, top + height - 7 * pixel);
    ctx.lineTo(at + 4 * pixel, top + height);
    ctx.lineTo(at - 4 * pixel, top + height);
    ctx.fill();
  } else {
    ctx.fillRect(at - pixel / 2, top, kind === "back" ? 2 * pixel : pixel, height);
  }
  if (kind === "warm") {
    ctx.globalAlpha = 0.14;
    ctx.fillRect(left, top, at - left, height);
  }
  ctx.restore();
}

/** The top of each series' bars, which stand on those of the series before. */
function stacked(values) {
  let tops = values[0].map(() => 0);
  return values.map((each) => {
    tops = tops.map((top, at) => Math.min(Number.MAX_VALUE, top + Math.max(0, each[at] ?? 0)));
    return tops;
  });
}

function bars(series, tops) {
  const paths = uPlot.paths.bars({ size: [tops[0].length > 200 ? 1 : 0.7, 28, 1] });
  const layer = ({ colour }, n) => [
    { paths, fill: colour, width: 0, points: { show: false } },
    tops[n],
  ];
  return series.map(layer).reverse();
}

function lines(series, values, { smoothing = 0, dots }) {
  return series.flatMap(({ colour, points, dashed, unjoined, ringed }, n) => {
    const lone = unjoined || points.filter(isDrawn).length < 2;
    const show = lone || Boolean(dots && points.length < 60);
    const marks = { show, size: unjoined ? 11 : 7, fill: colour };
    const style = { stroke: colour, width: 2, spanGaps: true, points: marks };
    const ring = { show: true, size: 17, width: 2, fill: "transparent" };
    if (ringed) return [[{ ...style, paths: () => null, points: ring }, values[n]]];
    if (unjoined) return [[{ ...style, paths: () => null }, values[n]]];
    if (dashed) return [[{ ...style, width: 1.5, dash: [5, 4] }, values[n]]];
    if (!smoothing) return [[style, values[n]]];
    const faint = { ...style, stroke: `${colour}48`, width: 1 };
    return [
      [faint, values[n]],
      [style, smoothed(values[n], smoothing)],
    ];
  });
}

/** An exponential moving average, corrected so that it does not start from zero. */
function smoothed(values, decay) {
  let total = 0;
  let weight = 0;
  return values.map((value) => {
    if (value === null) return null;
    total = decay * total + value;
    weight = decay * weight + 1;
    return total / weight;
  });
}

export function sparkline(values) {
  const box = h("div.spark", { "aria-hidden": "true" });
  const { place } = axisFor(values.filter(Number.isFinite));
  const places = values.map((value) => (Number.isFinite(value) ? place(value) : null));
  const settings = {
    padding: [3, 1, 3, 1],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false }, y: { range: [0, 1] } },
    axes: [{ show: false }, { show: false }],
    series: [{}, { stroke: colour(0), width: 1.5, spanGaps: true, points: { show: false } }],
  };
  const create = (width, height) =>
    new uPlot({ ...settings, width, height }, [[...values.keys()], places], box);
  plots.set(box, { create });
  sizes.observe(box);
  return box;
}
