// The curves of one run, or of several on the same axes.

import { address, ask, changed, go, here, link } from "../address.js";
import { chart, colour, swatch } from "../charts.js";
import { duration, empty, facts, h, heading, number, percent, plural, signed, sum, table, tone } from "../dom.js";
import { alarmList, measure } from "../parts.js";

const DASHES = [undefined, [6, 4], [2, 3], [10, 3, 2, 3]];
const CHARTED = ["loss", "entropy", "importance_ratio", "flat_groups", "collect_seconds", "train_seconds"];
const FIRST_ALARMS = 2;

const over = (records, read) => records.map((record) => [record.step, read(record)]);
const keysOf = (records, field) => [...new Set(records.flatMap((each) => Object.keys(each[field])))];
const share = (step, outcome) => (step.groups[outcome] ?? 0) / sum(Object.values(step.groups));

function phases({ steps, evals }) {
  return {
    collecting: over(steps, (step) => step.metrics.collect_seconds),
    training: over(steps, (step) => step.metrics.train_seconds),
    validating: over(evals, (each) => each.seconds),
  };
}

function failures({ steps }) {
  const counts = (cause) => [cause, over(steps, (step) => step.failures[cause] ?? 0)];
  return Object.fromEntries(keysOf(steps, "failures").map(counts));
}

function charts(runs, query) {
  const alone = runs.length === 1;
  const last = Math.max(1, ...runs.map(({ run }) => run.steps));
  const smoothing = Math.min(0.99, Math.max(0, Number(query.smoothing ?? (last > 40 ? 0.8 : 0)) || 0));
  const zoomed = Number(query.to) > Number(query.from);
  const inRun = (parts, values) => go(address(["run", runs[0].run.name, ...parts], values));
  const common = {
    smoothing,
    range: zoomed ? [Number(query.from), Number(query.to)] : null,
    zoom: (from, to) => go(changed({ from, to })),
    open: alone ? (step) => inRun(step ? ["step", step] : ["validation"]) : null,
  };
  const each = (table, read) =>
    runs.map((data, n) => ({ label: data.run.name, colour: colour(n), points: over(data[table], read) }));
  const metric = (name) => each("steps", (step) => step.metrics[name]);
  const curve = (title, note, series, options) => chart({ ...common, title, note, series, ...options });
  // One run's parts are stacked. Several runs keep their colours, and their parts differ by dash.
  const breakdown = (title, note, partsOf, firstColour, options) => {
    const names = [...new Set(runs.flatMap((data) => Object.keys(partsOf(data))))];
    const series = runs.flatMap((data, n) =>
      Object.entries(partsOf(data)).map(([name, points], part) =>
        alone
          ? { label: name, colour: colour(firstColour + part), points }
          : { label: `${data.run.name}: ${name}`, colour: colour(n), dash: DASHES[names.indexOf(name) % 4], points },
      ),
    );
    return curve(title, note, series, { bars: alone, legend: true, smoothing: 0, ...options });
  };
  const validated = {
    smoothing: 0,
    dots: true,
    blank: "No validation yet",
    open: alone ? (after) => inRun(["validation"], { after }) : null,
  };
  const judged = runs.every(({ best }) => best && "win_rate" in best.metrics);
  const others = keysOf(runs.flatMap(({ steps }) => steps), "metrics").filter((name) => !CHARTED.includes(name));
  const unreported = last > 1 ? { blank: "Not reported" } : {};
  const slider = h("input", {
    type: "range", min: 0, max: 0.95, step: 0.05, value: smoothing,
    onchange: (event) => location.replace(changed({ smoothing: event.target.value })),
  });
  return [
    h(
      "div.heading",
      h("div.row", h("h2", "Curves"), h("span.muted.optional", alone ? "Click to open a step, drag to zoom" : "Drag to zoom")),
      h(
        "div.row",
        zoomed && h("a.button", { href: changed({ from: null, to: null }) }, "Show all steps"),
        h("label.row.muted", "Smoothing", slider, h("span.amount", number(smoothing))),
      ),
    ),
    h(
      "div.charts.large",
      curve("Training reward", "mean of each step's rollouts", each("steps", (step) => step.reward_mean)),
      curve("Validation reward", judged ? "wins against the base model" : "held-out tasks", each("evals", (e) => e.reward_mean), validated),
    ),
    h(
      "div.charts",
      curve("Loss", "", metric("loss"), unreported),
      curve("Entropy", "falls as the model grows certain", metric("entropy"), unreported),
      curve("Importance ratio", "should stay near 1", metric("importance_ratio"), { around: [0.99, 1.01], ...unreported }),
      curve("Flat groups", "equal rewards teach nothing", each("steps", (step) => share(step, "flat")), { format: percent, around: [0, 1] }),
      breakdown("Failures", "training rollouts, by cause", failures, 4, { whole: true, blank: "No rollout has failed" }),
      breakdown("Time per phase", "seconds", phases, 0),
    ),
    h(
      "details",
      h("summary", "More curves"),
      h(
        "div.charts",
        curve("Validation success", "", each("evals", (e) => e.pass_at_1), { ...validated, format: percent }),
        curve("Trained tokens", "", each("steps", (step) => step.trained_tokens)),
        others.map((name) => curve(name, "", metric(name))),
      ),
    ),
  ];
}

function alarms(all) {
  const rest = all.slice(FIRST_ALARMS);
  const summary = h("summary", plural(rest.length, "earlier alarm"));
  return [alarmList(all.slice(0, FIRST_ALARMS)), rest.length > 0 && h("details", summary, alarmList(rest))];
}

function headline({ run, steps, evals, best, totals, started_at, ended_at }) {
  const [first, last] = [steps[0], steps.at(-1)];
  const gain = best && best.reward_mean - evals[0].reward_mean;
  const change = (from, to) => [h("span.muted", `${from} → `), to];
  const tokens = totals?.judge_prompt_tokens + totals?.judge_completion_tokens;
  const ended = run.live ? Date.now() / 1000 : ended_at;
  return facts(
    best && [
      "win_rate" in best.metrics ? "Wins against the base model" : "Validation reward",
      evals.length > 1 ? change(measure(evals[0]), measure(best)) : measure(best),
      evals.length > 1 ? [h(`span.${tone(gain)}`, signed(gain, 3)), `, best at step ${best.step}`] : "before training",
    ],
    best?.pass_at_1 != null && [
      "Success",
      evals.length > 1 ? change(percent(evals[0].pass_at_1), percent(best.pass_at_1)) : percent(best.pass_at_1),
      `on ${plural(best.tasks, "task")}`,
    ],
    last && ["Training reward", change(number(first.reward_mean), number(last.reward_mean)), "first and latest step"],
    ["Steps", [number(run.steps), run.planned > run.steps && h("span.muted", ` / ${number(run.planned)}`)], plural(last?.policy_step ?? 0, "update")],
    ["Rollouts", number(run.rollouts), `${number(sum(steps.map((step) => step.trained_tokens)))} tokens trained`],
    started_at && ended && ["Time", duration(ended - started_at), last && `${duration(sum(steps.map((step) => step.seconds)) / steps.length)} a step`],
    tokens && ["Judge", `$${number(totals.judge_cost, 4)}`, plural(tokens, "token")],
  );
}

function ending({ run, error }) {
  const killed = run.status === "killed" && "Its process ended without warning. Run the same command to go on.";
  return (error || killed) && h("div.message.error", h("div.role", `The run ${error ? "failed" : "was killed"}`), h("div.text", error || killed));
}

const setting = (value) => h("code.breaks", value === undefined ? "–" : String(value));

export const overview = {
  tab: "Overview",
  load: () => ask("overview"),
  live: ({ run }) => run.live,
  draw(data, query) {
    const config = Object.entries(data.config).map(([key, value]) => [h("code", key), setting(value)]);
    const untrained = empty("Nothing has been trained in this run. ", h("a", { href: link(["rollouts"]) }, "Read its rollouts."));
    return [
      heading(data.run.name, { beside: h("span.muted.breaks", data.run.model) }),
      ending(data),
      headline(data),
      alarms(data.alarms),
      data.started_at || data.run.steps ? charts([data], query) : untrained,
      config.length > 0 && h("details", h("summary", "Config"), table(["Key", "Value"], config)),
    ];
  },
};

export const compare = {
  load: async () => ({ runs: await Promise.all(here().runs.map((run) => ask("overview", { run }))) }),
  live: ({ runs }) => runs.some(({ run }) => run.live),
  draw({ runs }, query) {
    const top = heading("Compare runs", { trail: [["Runs", address([], { run: here().runs })]] });
    if (!runs.length) return [top, empty("Tick some runs in the list.")];
    const differs = (key) => new Set(runs.map(({ config }) => String(config[key]))).size > 1;
    const differences = keysOf(runs, "config").filter(differs).map((key) => [h("code", key), ...runs.map(({ config }) => setting(config[key]))]);
    const row = ({ run, steps, best }, n) => [
      h("a.stop.strong.row.tight", { href: address(["run", run.name]) }, swatch(colour(n)), run.name),
      number(run.steps),
      number(steps.at(-1)?.reward_mean),
      best ? [h("b", measure(best)), h("span.muted", ` at step ${best.step}`)] : "–",
    ];
    const named = ({ run: { name }, alarms }) =>
      alarms.map((alarm) => ({ ...alarm, run: { name, link: (parts, values) => address(["run", name, ...parts], values) } }));
    const raised = runs.flatMap(named);
    return [
      top,
      table(["Run", "number|Steps", "number.optional|Latest reward", "number|Best validation"], runs.map(row)),
      charts(runs, query),
      h("h2", "Config that differs"),
      differences.length ? table(["Key", ...runs.map(({ run }) => `|${run.name}`)], differences) : empty("None"),
      raised.length > 0 && [h("h2", "Alarms"), alarmList(raised)],
    ];
  },
};
