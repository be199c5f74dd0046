// Validation tasks before and after training.

import { changed, go, link } from "../address.js";
import { ask } from "../api.js";
import { chart, colour } from "../charts.js";
import {
  badge,
  empty,
  facts,
  h,
  heading,
  number,
  percent,
  plural,
  segments,
  select,
  table,
} from "../dom.js";
import { term } from "../glossary.js";
import {
  agentMetrics,
  failureKinds,
  measure,
  onTasks,
  pager,
  stateOf,
  taskPanel,
  total,
} from "../parts.js";
import { sideBySide } from "../talk.js";

const CHANGES = { better: "good", worse: "bad", same: "", unknown: "" };
const RESULTS = { failing: "bad", passing: "good", scored: "", judged: "", unscored: "" };

function choosers({ evals, best, before, after }) {
  const options = evals.map(({ step, warm_started: warm }) => {
    const latest = step === evals.at(-1).step;
    const marks = [warm && "warm start", step === best && "best", latest && "latest"].filter(
      Boolean,
    );
    return [step, `Step ${step}${marks.length ? ` (${marks.join(", ")})` : ""}`];
  });
  const chooser = (label, name, value) =>
    select(label, value, options, (step) => go(changed({ [name]: step, page: null })));
  return [chooser("Before", "before", before), chooser("After", "after", after)];
}

function side(sample, reward) {
  if (!sample) return "–";
  const words = sample.failure?.error ?? sample.replies.at(-1);
  return h(
    "div.scored",
    h("b", number(reward)),
    h("div.clamp.breaks.optional", stateOf(sample), " ", words),
  );
}

function resultBadge({ result, failing, scored }) {
  const some = failing.length > 0 && scored > 1;
  return badge(some ? `${failing.length} of ${scored} failing` : result, RESULTS[result]);
}

function noneYet({ run, first }) {
  if (first === "absent")
    return "No validation has finished. It needs tasks.validation in the config.";
  if (first === "awaited")
    return run.live
      ? "The run is starting. No validation has begun."
      : "The run ended as it started.";
  const rollouts = h(
    "a",
    { href: link(["rollouts"], { split: "validation" }) },
    "Read its rollouts.",
  );
  return [
    run.live ? "The first validation is running." : "The first validation never finished.",
    rollouts,
  ];
}

function summary(title, evaluation, unfit) {
  if (!evaluation) return null;
  const { misses, environment, other } = failureKinds(evaluation);
  const failed = [
    [misses, "missed"],
    [environment, "lost to the environment"],
    [other, "failed"],
  ].flatMap(([counts, what]) => (total(counts) ? [`${total(counts)} ${what}`] : []));
  const means = agentMetrics(evaluation.metrics).map(([name, mean]) => `${name} ${number(mean)}`);
  let success = "win_rate" in evaluation.metrics ? "wins against the base model" : "mean reward";
  if (evaluation.pass_at_1 !== null) success = `${percent(evaluation.pass_at_1)} success`;
  return [
    term("Validation", `${title}, step ${evaluation.step}`),
    measure(evaluation),
    [
      success,
      evaluation.lost > 0 && [" ", onTasks(evaluation)],
      unfit.includes(evaluation.step) && ", so it cannot be the best",
      [...failed, ...means].map((each) => `, ${each}`),
    ],
  ];
}

/** The list's filters, of which one applies at a time. */
function filters({ changes, results }, query) {
  const filter = (count, text, { change, result } = {}) => [
    `${number(count)} ${text}`,
    changed({ change, result, page: null }),
    change === query.change && result === query.result,
  ];
  const those = (name, kinds, counts) =>
    Object.keys(kinds)
      .filter((kind) => counts[kind] || kind === query[name])
      .map((kind) => filter(counts[kind] ?? 0, kind, { [name]: kind }));
  return [
    segments([filter(total(changes), "in all"), ...those("result", RESULTS, results)]),
    segments(those("change", CHANGES, changes)),
  ];
}

export const validation = {
  tab: "Validation",
  load: ({ before, after, change, result, page }) =>
    ask("validation", { before, after, change, result, page }),
  draw(data, query) {
    const { evals, before, after } = data;
    if (!evals.length) return [heading("Validation"), empty(noneYet(data))];
    const at = (step) => evals.find((each) => each.step === step);
    const latest = evals.at(-1);
    const listed = { before, after, change: query.change, result: query.result };
    const row = (task) => [
      h(
        "a.stop.clamp.breaks",
        { href: link(["validation", task.number], listed) },
        task.samples.find(Boolean).prompt || `Task ${task.number}`,
      ),
      side(task.samples[0], task.rewards[0]),
      side(task.samples[1], task.rewards[1]),
      h(
        "div.verdicts",
        resultBadge(task),
        // Green would say that all is well with a task that has only failed by less.
        task.change !== "unknown" &&
          badge(
            task.change,
            task.failing.length && task.change === "better" ? "" : CHANGES[task.change],
          ),
      ),
    ];
    const columns = ["third|Task", `third|Step ${before}`, `third|Step ${after}`, "number|Result"];
    return [
      heading("Validation"),
      facts(
        summary("Before", at(before), data.unfit),
        summary("After", at(after), data.unfit),
        ![before, after].includes(latest.step) && summary("Latest", latest, data.unfit),
        [
          "Tasks",
          number(total(data.changes)),
          [
            plural(evals.length, "validation"),
            latest.pass_at_1 !== null && `; a reward of ${number(data.threshold)} passes`,
          ],
        ],
      ),
      h("div.filters", choosers(data), filters(data, query)),
      data.tasks.length ? table(columns, data.tasks.map(row)) : empty("No task matches."),
      pager(Number(query.page) || 0, data.pages),
    ];
  },
};

export const task = {
  tab: "Validation",
  load: async ({ before, after, sample, change, result }, { names: [name] }) => ({
    ...(await ask("task", { number: name, before, after, sample, change, result })),
    position: Number(name),
  }),
  draw(data, query) {
    const { position, before, after, history } = data;
    const listed = { before, after, change: query.change, result: query.result };
    const beside = (to) => to !== null && link(["validation", to], listed);
    const samples = Array.from({ length: data.samples }, (_, n) => [
      n,
      `${n + 1}${data.failing.includes(n) ? " (failing)" : ""}`,
    ]);
    const series = [{ label: "reward", colour: colour(0), points: history }];
    const open = (step) => go(changed({ after: step }));
    return [
      heading(`Task ${position}`, {
        trail: [["Validation", link(["validation"], { ...listed, page: data.page || null })]],
        previous: beside(data.previous),
        next: beside(data.next),
        beside: resultBadge(data),
      }),
      h(
        "div.charts.large.low",
        taskPanel(data.task),
        chart({
          title: "Reward on this task",
          note: "click a step to read it",
          series,
          dots: true,
          open,
        }),
      ),
      h(
        "div.filters",
        choosers(data),
        samples.length > 1 &&
          select("Sample", data.sample, samples, (sample) => go(changed({ sample }))),
      ),
      sideBySide(data.sides, { titles: [`Before: step ${before}`, `After: step ${after}`] }),
    ];
  },
};
