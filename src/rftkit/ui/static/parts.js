// What several pages show: rewards, advantages, tasks and alarms.

import { changed, link } from "./address.js";
import { badge, h, number, percent, plural, signed, sum, tone } from "./dom.js";

const OUTCOMES = {
  trained: ["good", "Its rewards differ, so the model learned from it."],
  flat: ["warn", "Every rollout got the same reward, so it taught nothing."],
  failed: ["bad", "Fewer than two rollouts were scored, so it taught nothing."],
};
const BLAMES = {
  miss: ["miss", "bad", "The model's own output led to this, so it is scored."],
  environment: ["environment", "warn", "This was not the model's doing, so it is not scored."],
};
const AGENT = "agent/";
const LISTED_STEPS = 6;
const LISTED_TURNS = 8;
const LONG_WORD = 24;

export const shortId = (id) => (id.length > 20 ? id.slice(0, 8) : id);
export const measure = (each) => ("win_rate" in each.metrics ? percent : number)(each.reward_mean);
export const change = (from, to) => [h("span.muted", `${from} → `), to];

export const isGrpo = (step) => !step.supervised && step.went_back_to === null;
/** A count of tokens, which a provider may not have reported. */
export const tokenCount = (count) =>
  count === null ? "tokens not reported" : plural(count, "token");

/** Its lines break between words, and inside only those that may be too long for one. */
export function command(text) {
  const words = text
    .split(" ")
    .map((word, n) => [n > 0 && " ", word.length < LONG_WORD ? h("span.whole", word) : word]);
  return h("code.command", words);
}

/** A message of the terminal's, with what it has in backticks as code. */
export const withCode = (text) =>
  text.split("`").map((part, n) => (n % 2 ? h("code", part) : part));

/** The tasks that a validation's figure rests on. */
export function onTasks({ tasks, lost }) {
  if (!lost) return `on ${plural(tasks, "task")}`;
  return h("strong.bad", `on only ${number(tasks - lost)} of ${plural(tasks, "task")}`);
}

/** How validation has gone: its first and `latest` figure, the gain or loss, and the best. */
export function validationTrend(before, latest, best) {
  const lost = latest.lost > 0 && [onTasks(latest), ", "];
  if (before.step === latest.step) return [measure(latest), [lost, "before training"]];
  const gain = (latest.reward_mean ?? NaN) - (before.reward_mean ?? NaN);
  const points = "win_rate" in latest.metrics ? `${signed(100 * gain, 1)} points` : signed(gain, 3);
  const moved = gain ? h(`span.${tone(gain)}`, points) : "no change";
  const peak = best.step === latest.step ? "best" : `best ${measure(best)}`;
  return [
    change(measure(before), h(`b.${gain < 0 ? "bad" : ""}`, measure(latest))),
    [
      !Number.isNaN(gain) && latest.lost === before.lost && [moved, ", "],
      lost,
      `${peak} at step ${best.step}`,
    ],
  ];
}

export const explainOutcome = (outcome) =>
  OUTCOMES[outcome]?.[1] ?? "No step has used it yet, so it has no advantages.";

export function outcomeBadge(outcome) {
  const shown = badge(outcome ?? "not trained yet", OUTCOMES[outcome]?.[0]);
  shown.title = explainOutcome(outcome);
  return shown;
}

/** The reward that training used, else the agent's, else the judge's. A failure has none of its own. */
export function rewardOf(rollout) {
  if ("reward" in rollout) return rollout.reward;
  return rollout.failure ? null : rollout.rewards ? sum(rollout.rewards) : rollout.score;
}

export function stateOf({ failure, blame, status, running, passed }) {
  if (running) return badge("running", "live");
  if (failure) return failureBadge(failure.cause, blame);
  if (passed !== null) return passed ? badge("passed", "good") : badge("did not pass", "bad");
  return status === "pending" ? badge("unfinished") : null;
}

export function failureBadge(cause, blame) {
  const [kind, colour, meaning] = BLAMES[blame] ?? [];
  const shown = badge(kind ? `${kind}: ${cause}` : cause, colour ?? "bad");
  if (meaning) shown.title = meaning;
  return shown;
}

/** The failures of a step or validation by cause, in three kinds that add up to them all. */
export function failureKinds({ failures, misses, environment_failures: environment }) {
  const rest = Object.entries(failures)
    .map(([cause, count]) => [cause, count - (misses[cause] ?? 0) - (environment[cause] ?? 0)])
    .filter(([, count]) => count > 0);
  return { misses, environment, other: Object.fromEntries(rest) };
}

export const total = (counts) => sum(Object.values(counts));
export const byCause = (counts) =>
  Object.entries(counts)
    .map(([cause, count]) => `${number(count)} ${cause}`)
    .join(", ");

export const isAgents = (metric) => metric.startsWith(AGENT);

/** The names and means of the handler's metrics, among those of a step or validation. */
export const agentMetrics = (metrics) =>
  Object.entries(metrics)
    .filter(([name]) => isAgents(name))
    .map(([name, value]) => [name.slice(AGENT.length), value]);

export function advantageOf({ advantage, advantages }) {
  const chip = (value) => h(`span.advantage.${tone(value)}`, { title: "Advantage" }, signed(value));
  const more = advantages?.length > LISTED_TURNS && h("span.muted", "…");
  if (advantages) return h("span.advantages", advantages.slice(0, LISTED_TURNS).map(chip), more);
  return advantage === undefined ? null : chip(advantage);
}

export function taskPanel(task) {
  const column = ([name, text]) => h("div", h("dt", name), h("dd.text", text));
  const columns = Object.entries(task);
  return columns.length ? h("dl.panel.task", { "aria-label": "Task" }, columns.map(column)) : null;
}

export function alarmList(alarms, { withSteps = true } = {}) {
  const item = ({ headline, detail, cause, steps, run, phase, filters }) => {
    const to = (parts, values) => (run ? run.link(parts, values) : link(parts, values));
    const recent = steps
      .slice(0, LISTED_STEPS)
      .map((step) => h("a", { href: to(["step", step]) }, step));
    const more = steps.length > LISTED_STEPS && `and ${number(steps.length - LISTED_STEPS)} more`;
    const failed = to(["rollouts"], {
      outcome: cause,
      ...(filters ?? { split: "train", step: withSteps ? null : steps[0] }),
    });
    return h(
      "li",
      h(
        "div.row",
        run && badge(run.name),
        phase && badge(phase, "warn"),
        headline && h("strong", headline),
        withSteps &&
          !phase &&
          h("span.row.muted", steps.length > 1 ? "steps" : "step", recent, more),
        cause && filters !== null && h("a", { href: failed }, "Read them"),
      ),
      h(
        "p.text",
        detail.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()),
      ),
    );
  };
  return alarms.length ? h("ul.alarms", { "aria-label": "Alarms" }, alarms.map(item)) : null;
}

export function pager(page, pages) {
  const button = (text, to) =>
    h("a.button", { href: to >= 0 && to < pages ? changed({ page: to || null }) : null }, text);
  const where = h("span.muted", `Page ${page + 1} of ${pages}`);
  return pages > 1
    ? h("nav.pager", button("‹ Back", page - 1), where, button("More ›", page + 1))
    : null;
}
