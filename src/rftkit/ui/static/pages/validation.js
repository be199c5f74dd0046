// Validation tasks before and after training.

import { ask, changed, go, link } from "../address.js";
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
  sum,
  table,
} from "../dom.js";
import { measure, pager, stateOf, taskPanel } from "../parts.js";
import { sideBySide } from "../talk.js";

const CHANGES = { better: "good", worse: "bad", same: "", unknown: "" };

function choosers({ evals, best, before, after }) {
  const options = evals.map(({ step }) => [step, `Step ${step}${step === best ? " (best)" : ""}`]);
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

function result(title, evaluation) {
  if (!evaluation) return null;
  const failed = sum(Object.values(evaluation.failures));
  const success =
    evaluation.pass_at_1 === null
      ? "wins against the base model"
      : `${percent(evaluation.pass_at_1)} success`;
  return [
    `${title}, step ${evaluation.step}`,
    measure(evaluation),
    success + (failed ? `, ${failed} failed` : ""),
  ];
}

export const validation = {
  tab: "Validation",
  load: ({ before, after, change, page }) => ask("validation", { before, after, change, page }),
  live: ({ run }) => run.live,
  draw(data, query) {
    const { evals, before, after, changes } = data;
    if (!evals.length) {
      return [
        heading("Validation"),
        empty("No validation has finished. It needs tasks.validation in the config."),
      ];
    }
    const at = (step) => evals.find((each) => each.step === step);
    const total = sum(Object.values(changes));
    const filter = (change) => [
      `${number(change ? changes[change] : total)} ${change ?? "in all"}`,
      changed({ change, page: null }),
      change === query.change,
    ];
    const row = ({ number: task, samples, rewards, change }) => [
      h(
        "a.stop.clamp.breaks",
        { href: link(["validation", task], { before, after }) },
        samples.find(Boolean).prompt || `Task ${task}`,
      ),
      side(samples[0], rewards[0]),
      side(samples[1], rewards[1]),
      change === "unknown" ? "–" : badge(change, CHANGES[change]),
    ];
    const columns = ["third|Task", `third|Step ${before}`, `third|Step ${after}`, "number|Change"];
    const present = Object.keys(CHANGES).filter((change) => changes[change]);
    return [
      heading("Validation"),
      facts(result("Before", at(before)), result("After", at(after)), [
        "Tasks",
        number(total),
        plural(evals.length, "validation"),
      ]),
      h("div.filters", choosers(data), segments([undefined, ...present].map(filter))),
      data.tasks.length ? table(columns, data.tasks.map(row)) : empty("No task matches."),
      pager(Number(query.page) || 0, data.pages),
    ];
  },
};

export const task = {
  tab: "Validation",
  load: async ({ before, after, sample }, name) => ({
    ...(await ask("task", { number: name, before, after, sample })),
    position: Number(name),
  }),
  draw(data, query) {
    const { position, before, after, history } = data;
    const beside = (to) =>
      to >= 0 && to < data.evals[0]?.tasks && link(["validation", to], { before, after });
    const samples = Array.from({ length: data.samples }, (_, n) => [n, n + 1]);
    const series = [{ label: "reward", colour: colour(0), points: history }];
    const open = (step) => go(changed({ after: step }));
    return [
      heading(`Task ${position}`, {
        trail: [["Validation", link(["validation"], { before, after })]],
        previous: beside(position - 1),
        next: beside(position + 1),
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
          blank: "The agent gave no reward",
        }),
      ),
      h(
        "div.filters",
        choosers(data),
        samples.length > 1 &&
          select("Sample", query.sample, samples, (sample) => go(changed({ sample }))),
      ),
      sideBySide(data.sides, [`Before: step ${before}`, `After: step ${after}`]),
    ];
  },
};
