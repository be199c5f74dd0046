// The curves of one run, or of several on the same axes.

import { address, changed, go } from "./address.js";
import { chart, colour } from "./charts.js";
import { h, number, percent, plural, sum } from "./dom.js";
import { agentTerm, metricTerm } from "./glossary.js";
import { failureKinds, isAgents, isGrpo } from "./parts.js";

// These have charts of their own above "More curves", or are no figures to follow.
const CHARTED = [
  "loss",
  "entropy",
  "importance_ratio",
  "flat_groups",
  "collect_seconds",
  "train_seconds",
  "movement",
  "movement_target",
  "lessons",
  "supervised_loss",
  "supervised_held_out_loss",
  "supervised_seconds_left",
];
const GREY = colour(7);
const RED = colour(4);

const over = (records, read) => records.map((record) => [record.step, read(record)]);
export const keysOf = (records, field) => [
  ...new Set(records.flatMap((each) => Object.keys(each[field]))),
];
const TABLES = {
  steps: ({ steps }) => steps,
  grpo: ({ steps }) => steps.filter((step) => !step.supervised),
  warm: ({ steps }) => steps.filter((step) => step.supervised),
  evals: ({ evals }) => evals,
};
const flatShare = (step) =>
  isGrpo(step) ? (step.groups.flat ?? 0) / sum(Object.values(step.groups)) : null;

function phases({ steps, evals }) {
  return {
    collecting: over(steps, (step) => step.metrics.collect_seconds),
    training: over(steps, (step) => (step.supervised ? step.seconds : step.metrics.train_seconds)),
    validating: over(evals, (each) => each.seconds),
  };
}

/** For one kind of failure, a run's counts of each cause, the unfinished step's among them. */
const failures = (kind) => (data) => {
  const steps = TABLES.grpo(data);
  if (Object.keys(data.unfinished.failures).length)
    steps.push({ step: data.run.steps + 1, ...data.unfinished });
  const kinds = steps.map((step) => ({ step: step.step, ...failureKinds(step) }));
  const counts = (cause) => [cause, over(kinds, (each) => each[kind][cause] ?? 0)];
  return Object.fromEntries(keysOf(kinds, kind).map(counts));
};

function marksOf({ steps }) {
  const marks = [];
  const warm = steps.findLast((step) => step.supervised);
  if (warm) marks.push({ kind: "warm", step: warm.step, text: "the warm start's last step" });
  for (const { step, went_back_to: best, metrics } of steps) {
    if (best !== null) marks.push({ kind: "back", step, text: `went back to step ${best}` });
    if (metrics.lessons)
      marks.push({ kind: "taught", step, text: `taught ${plural(metrics.lessons, "lesson")}` });
  }
  return marks;
}

/** Makes the charts of some runs, under the zoom and smoothing that the address asks for. */
class Curves {
  constructor(runs, query) {
    this.runs = runs;
    this.alone = runs.length === 1;
    this.last = Math.max(1, ...runs.map(({ run }) => run.steps));
    const smoothing = Number(query.smoothing ?? (this.last > 50 ? 0.8 : 0)) || 0;
    this.smoothing = Math.min(0.99, Math.max(0, smoothing));
    const within = (step) => Math.max(0, Math.min(this.last + 1, Math.round(Number(step))));
    const [from, to] = [within(query.from), within(query.to)];
    this.zoomed = to > from ? [from, to] : null;
    this.marks = this.alone ? marksOf(runs[0]) : [];
  }

  /** Leads to a page of the run, if there is only one. */
  opener(place) {
    const name = this.runs[0].run.name;
    return (step) => {
      const [parts, values] = place(step);
      if (this.alone) go(address(["run", name, ...parts], values));
    };
  }

  /** A series for each run. */
  each(table, read, label) {
    return this.runs.map((data, n) => ({
      label: (this.alone && label) || data.run.name,
      colour: colour(n),
      points: over(TABLES[table](data), read),
    }));
  }

  metric(name, table = "grpo", label = null) {
    return this.each(table, (record) => record.metrics[name], label);
  }

  /** A further series, which only a run alone has room for. */
  beside(table, read, style) {
    return this.alone ? [{ ...this.each(table, read)[0], ...style }] : [];
  }

  curve(title, note, series, { range = [undefined, this.last], ...options } = {}) {
    return chart({
      title,
      note,
      series,
      named: !this.alone,
      smoothing: this.smoothing,
      marks: this.marks.filter(({ kind }) => kind !== "taught"),
      range: this.zoomed ?? range,
      zoom: (from, to) => go(changed({ from, to })),
      open: this.opener((step) => [step ? ["step", step] : ["validation"]]),
      ...options,
    });
  }

  /** One that lost many of its tasks stands apart, since its figure says little. */
  validated(title, note, read, options) {
    // Before there is a second validation, the story above the curves has all there is to say.
    if (this.alone && this.runs[0].evals.every((each) => each.step === 0)) return null;
    const sound = (each) => (each.is_unfit ? null : read(each));
    const unfit = (each) => (each.is_unfit ? read(each) : null);
    const apart = { label: "lost too many tasks to count", colour: RED, unjoined: true };
    const series = [
      ...this.each("evals", sound, "validation"),
      ...this.beside("evals", unfit, apart),
    ];
    const open = this.opener((after) => [["validation"], { after }]);
    return this.curve(title, note, series, { smoothing: 0, dots: true, open, ...options });
  }

  /** One run's parts are stacked. Several runs get a chart for each part. */
  breakdown(title, note, partsOf, firstColour, options) {
    const parts = this.runs.map(partsOf);
    const names = [...new Set(parts.flatMap(Object.keys))];
    if (this.alone) {
      const series = names.map((name, n) => ({
        label: name,
        colour: colour(firstColour + n),
        points: parts[0][name],
      }));
      return this.curve(title, note, series, { bars: true, range: [], ...options });
    }
    const overlaid = (name) =>
      this.runs.map(({ run, steps }, n) => ({
        label: run.name,
        colour: colour(n),
        points: parts[n][name] ?? over(steps, () => 0),
      }));
    const titled = (name) => h("span", { "data-term": title }, `${title}: ${name}`);
    return names.map((name) =>
      this.curve(titled(name), note, overlaid(name), { around: [0], range: [], ...options }),
    );
  }

  recorded(table) {
    return keysOf(this.runs.flatMap(TABLES[table]), "metrics");
  }
}

function rewards(curves) {
  const judged = curves.runs.every(({ best }) => best && "win_rate" in best.metrics);
  const isWarmed = curves.marks.some(({ kind }) => kind === "warm");
  return [
    curves.curve(
      "Training reward",
      "on the tasks that it trains on",
      curves.each(isWarmed ? "steps" : "grpo", (step) => step.reward_mean),
      { marks: curves.marks, range: [isWarmed ? 0 : undefined, curves.last] },
    ),
    curves.validated(
      "Validation reward",
      judged ? "wins against the base model" : "on held-out tasks",
      (each) => each.reward_mean,
    ),
  ];
}

function learning(curves) {
  const heldOut = (step) => step.metrics.supervised_held_out_loss;
  const target = (step) => step.metrics.movement_target;
  const watched = (table) => curves.recorded(table).filter(isAgents);
  const failed = (title, note, kind) =>
    curves.breakdown(title, note, failures(kind), 4, { whole: true });
  return [
    curves.curve(
      "Warm start loss",
      "falls as it learns to imitate",
      [
        ...curves.metric("supervised_loss", "warm", "trained on"),
        ...curves.beside("warm", heldOut, { label: "held out", colour: colour(1) }),
      ],
      { smoothing: 0, dots: true, around: [0], range: [], marks: [] },
    ),
    curves.recorded("grpo").includes("movement") &&
      curves.curve(
        "Movement",
        "how far each update moved the model",
        [
          ...curves.metric("movement", "grpo", "moved"),
          ...curves.beside("grpo", target, { label: "target", colour: GREY, dashed: true }),
        ],
        { around: [0], marks: curves.marks },
      ),
    curves.curve("Flat groups", "equal rewards teach nothing", curves.each("grpo", flatShare), {
      format: percent,
      around: [0, 1],
    }),
    watched("grpo").map((name) => curves.curve(agentTerm(name), "training", curves.metric(name))),
    watched("evals").map((name) =>
      curves.validated(agentTerm(name), "validation", (each) => each.metrics[name]),
    ),
    curves.curve("Loss", "GRPO's, which need not fall", curves.metric("loss")),
    curves.curve("Entropy", "falls as the model grows certain", curves.metric("entropy")),
    curves.curve("Importance ratio", "should stay near 1", curves.metric("importance_ratio"), {
      around: [0.99, 1.01],
    }),
    failed("Misses", "in training: the model's failures, scored", "misses"),
    failed("Environment failures", "in training: retried, never scored", "environment"),
    failed("Other failures", "in training", "other"),
    curves.runs.some(({ steps }) => steps.length) &&
      curves.breakdown("Time per phase", "seconds", phases, 0),
  ];
}

function more(curves) {
  const names = curves
    .recorded("steps")
    .filter((name) => !CHARTED.includes(name) && !isAgents(name));
  const isEverSet = (name) =>
    curves.runs.some(({ steps }) => steps.some(({ metrics }) => metrics[name]));
  const zeros = names.filter((name) => !isEverSet(name));
  const other = (name) => {
    const isWarm = name.startsWith("supervised_");
    const series = curves.metric(name, isWarm ? "warm" : "grpo");
    return curves.curve(metricTerm(name), "", series, isWarm ? { range: [], marks: [] } : {});
  };
  const charts = [
    curves.validated("Validation success", "", (each) => each.pass_at_1, {
      format: percent,
      around: [0, 1],
    }),
    curves.curve(
      "Trained tokens",
      "",
      curves.each("steps", (step) => step.trained_tokens),
    ),
    ...names.filter(isEverSet).map(other),
  ];
  return (
    charts.some(Boolean) &&
    h(
      "details",
      h("summary", "More curves"),
      h("div.charts", charts),
      zeros.length > 0 && h("p.muted.zeros", `These were 0 at every step: ${zeros.join(", ")}.`),
    )
  );
}

function controls({ alone, zoomed, smoothing }) {
  const slider = h("input", {
    type: "range",
    name: "smoothing",
    min: 0,
    max: 0.95,
    step: 0.05,
    value: smoothing,
    onchange: (event) => location.replace(changed({ smoothing: event.target.value })),
  });
  return h(
    "div.heading",
    h(
      "div.row",
      h("h2", "Curves"),
      h("span.muted.optional", alone ? "Click to open a step, drag to zoom" : "Drag to zoom"),
    ),
    h(
      "div.row",
      zoomed && h("a.button", { href: changed({ from: null, to: null }) }, "Show all steps"),
      h("label.row.muted", "Smoothing", slider, h("span", number(smoothing))),
    ),
  );
}

export function curves(runs, query) {
  const made = new Curves(runs, query);
  const grids = [h("div.charts.large", rewards(made)), h("div.charts", learning(made))];
  const drawn = grids.filter((grid) => grid.childElementCount);
  return drawn.length > 0 && [controls(made), drawn, more(made)];
}
