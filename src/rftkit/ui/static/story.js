// A run's stages side by side: what each added, what it cost, and what is going on in it now.

import { link } from "./address.js";
import { badge, duration, fixed, h, number, percent, plural, sum } from "./dom.js";
import { term } from "./glossary.js";
import { command, failureKinds, isGrpo, measure, onTasks, withCode } from "./parts.js";
import { CHOICES, candidateName, dollars, measuringNow } from "./verdicts.js";

const FINDINGS = { gain: "good", loss: "bad", "none shown": "warn" };
const KINDS = { misses: "missed", environment: "lost to the environment", other: "failed" };

const line = (...parts) => h("p", parts);
const aside = (...parts) => h("p.muted", parts);
const now = (...parts) => h("p.live", parts);
const list = (...parts) => parts.filter(Boolean).join(", ");

function stage(title, href, body, cost) {
  const top = h("h2", href ? h("a", { href }, title) : title);
  const bottom = cost?.some(Boolean) && h("div.cost", cost);
  return h("li.panel.stage", { "aria-label": title }, top, body, bottom);
}

/** Success is the plainer figure, but would hide a rise in rewards that are not just 0 or 1. */
function result({ evals }, evaluation) {
  const { pass_at_1: success, metrics } = evaluation;
  const isPassOrFail = evals.every((each) => each.pass_at_1 === each.reward_mean);
  let figure = [measure(evaluation), term("Validation reward", "reward")];
  if ("win_rate" in metrics) figure[1] = term("Wins against the base model", "wins");
  else if (isPassOrFail) figure = [percent(success), term("Success", "success")];
  if (evaluation.is_unfit)
    return [
      h("p.verdict.bad", "Too few tasks to tell"),
      aside(figure[0], " ", figure[1], " ", onTasks(evaluation)),
    ];
  const also = !isPassOrFail && success !== null && `${percent(success)} success `;
  return [
    h("p.figure", h("b", figure[0]), " ", figure[1]),
    aside(also, onTasks(evaluation), evaluation.step > 0 && `, after step ${evaluation.step}`),
  ];
}

function gained(gain, other) {
  if (!gain) return null;
  const means = [gain, other].map((each) => each?.difference.mean);
  const isShared = other?.measure === gain.measure && means.every((mean) => mean > 0);
  const share = isShared && ` It is ${percent(means[0] / sum(means))} of the run's gain.`;
  return h(
    "div.gain",
    { title: gain.sentence },
    h(
      "p.row",
      h("strong", term("Gain", gain.amount)),
      badge(gain.conclusion, FINDINGS[gain.finding]),
    ),
    h("p.muted.small", `Added to ${gain.before}: ${gain.evidence}.`, share),
  );
}

/** The failures of some steps or validations, each cause leading to its rollouts. */
function failed(where, records, filters) {
  const kinds = records.map(failureKinds);
  const links = Object.entries(KINDS).flatMap(([kind, words]) => {
    const causes = new Set(kinds.flatMap((each) => Object.keys(each[kind])));
    return [...causes].map((cause) => {
      const count = sum(kinds.map((each) => each[kind][cause] ?? 0));
      const href = link(["rollouts"], { ...filters, outcome: cause === "unscored" ? null : cause });
      return h("a", { href }, `${number(count)} ${words} (${cause})`);
    });
  });
  const joined = links.flatMap((each, n) => [n > 0 && ", ", each]);
  return links.length > 0 && h("p.failed", `${where}: `, joined);
}

function validating(data) {
  const { run, evals, validating, config } = data;
  if (!run.live || run.status !== "validating") return null;
  const wanted = evals.length > 0 && evals[0].tasks * (config["eval.samples"] ?? 1);
  const filters = { split: "validation", step: run.steps };
  const done = wanted ? `${number(validating.done)} of ${number(wanted)}` : number(validating.done);
  return [
    now(h("a", { href: link(["rollouts"], filters) }, "Validating"), `: ${done} rollouts done`),
    failed("So far", [validating], filters),
  ];
}

function validationCost(evals) {
  const rollouts = sum(evals.map((each) => each.rollouts));
  return rollouts > 0 && line(plural(rollouts, "validation rollout"));
}

const inValidation = (evaluation) =>
  evaluation && failed("Validation", [evaluation], { split: "validation", step: evaluation.step });

function base(data) {
  const { run, evals, config } = data;
  const first = evals[0]?.step === 0 && evals[0];
  const isNow = run.live && data.stage === "base";
  const waiting = isNow ? run.status !== "validating" && now("Starting") : aside("Not validated");
  return stage(
    config["train.init_adapter"] ? "Starting adapter" : "Base model",
    first && link(["validation"], { after: 0 }),
    [first ? result(data, first) : waiting, isNow && validating(data), inValidation(first)],
    [first && validationCost([first])],
  );
}

/** A task that was lost is told apart, or an outage would read as a weak teacher. */
function taught({ finished, passed, lost }) {
  const those = (outcome, text) =>
    h("a", { href: link(["rollouts"], { split: "teacher", outcome }) }, text);
  const rate = finished > 0 && ` (${percent(passed / finished)})`;
  return line(
    term("Teacher"),
    ": ",
    finished > 0 && [
      those("passed", `${number(passed)} of ${plural(finished, "task")} passed`),
      rate,
    ],
    !finished && !lost && "no task has ended",
    lost > 0 && [
      finished > 0 && ", ",
      h("span.failed", those("unrewarded", `${plural(lost, "task")} lost to failures`)),
    ],
  );
}

function warming(data, steps) {
  const { run, teaching, warm_start: plan } = data;
  if (run.status === "teaching") {
    const done = (teaching?.warm.finished ?? 0) + (teaching?.warm.lost ?? 0);
    const of = teaching?.planned ? ` of ${number(teaching.planned)}` : "";
    return now(`The teacher has run ${number(done)}${of} tasks`);
  }
  if (run.status === "validating") return validating(data);
  if (!plan?.steps) return now("Choosing its transcripts");
  const left = steps.at(-1)?.metrics.supervised_seconds_left;
  return now(
    `Training on step ${steps.length + 1} of at least ${plan.steps}`,
    left > 0 && `, with ${duration(left)} or more to go`,
  );
}

function warmStart(data) {
  const { run, evals, gains, teaching, teacher, warm_start: plan } = data;
  const steps = data.steps.filter((step) => step.supervised);
  if (!steps.length && !Object.keys(data.config).some((key) => key.startsWith("warm_start.")))
    return null;
  const validated = evals.find((each) => each.warm_started);
  const isNow = run.live && data.stage === "warm";
  const latest = (name) => steps.findLast((step) => name in step.metrics)?.metrics[name];
  const [loss, heldOut] = [latest("supervised_loss"), latest("supervised_held_out_loss")];
  let state = steps.length ? "Unfinished" : "Not begun";
  if (steps.length && steps.length >= plan?.steps) state = "Not validated";
  const tokens = teacher?.prompt_tokens + teacher?.completion_tokens;
  return stage(
    "Warm start",
    validated && link(["validation"], { after: validated.step }),
    [
      validated ? result(data, validated) : !isNow && aside(state),
      gained(gains.warm, gains.grpo),
      isNow && warming(data, steps),
      inValidation(validated),
    ],
    [
      teaching?.warm.tasks > 0 && taught(teaching.warm),
      tokens > 0 && line(`${number(tokens)} of the teacher's tokens in all`),
      steps.length > 0 &&
        line(
          list(
            plan?.transcripts && plural(plan.transcripts, "transcript"),
            plural(steps.length, "step"),
            duration(sum(steps.map((step) => step.seconds))),
          ),
        ),
      validated && validationCost([validated]),
      loss != null &&
        line(
          term("Warm start loss", "Loss"),
          ` ${number(loss)}`,
          heldOut != null && `, held out ${number(heldOut)}`,
        ),
    ],
  );
}

function stepping(data) {
  const { run, collecting } = data;
  if (run.status === "validating") return validating(data);
  if (!run.next_step) return null;
  const step = h("a", { href: link(["step", run.next_step]) }, `Step ${run.next_step}`);
  return now(step, `: ${run.status}, ${plural(collecting.done, "rollout")} done`);
}

function grpo(data) {
  const { run, evals, gains, teaching } = data;
  const steps = data.steps.filter(isGrpo);
  const best = evals.find((each) => each.step === data.tuned_step);
  const latest = evals.at(-1);
  const isNow = run.live && data.stage === "grpo";
  const isWarmed = evals.some((each) => each.warm_started);
  const later = evals.filter((each) => each.step >= steps[0]?.step);
  const lessons = sum(steps.map((step) => step.metrics.lessons ?? 0));
  const falls = data.steps.filter((step) => step.went_back_to !== null).length;
  let state = run.status === "completed" ? "Not run" : "Not begun";
  if (steps.length) state = "Not validated";
  if (steps.length && steps.every((step) => !step.trained_tokens))
    state = "It made no update, since no group had rollouts with different rewards.";
  const isUncompared = best && !gains.grpo && isWarmed && "win_rate" in best.metrics;
  return stage(
    "GRPO",
    best &&
      link(["validation"], { before: evals.find((e) => e.warm_started)?.step, after: best.step }),
    [
      best ? result(data, best) : !isNow && aside(state),
      gained(gains.grpo, gains.warm),
      isUncompared &&
        aside(
          withCode(
            "The judge compared this only with the base model. `rftkit eval` compares the stages.",
          ),
        ),
      best &&
        latest !== best &&
        aside(
          `That is its best. After step ${latest.step} it had ${measure(latest)}, `,
          onTasks(latest),
          ".",
        ),
      isNow && stepping(data),
      failed("Training", [...steps, data.unfinished], { split: "train" }),
      failed("Validation", later, { split: "validation" }),
    ],
    [
      steps.length > 0 &&
        line(
          list(
            plural(steps.length, "step"),
            plural(data.training_rollouts, "rollout"),
            duration(sum(steps.map((step) => step.seconds))),
          ),
        ),
      validationCost(later),
      lessons > 0 && line(term("Lessons", `${plural(lessons, "lesson")} taught`)),
      teaching?.grpo.tasks > 0 && taught(teaching.grpo),
      falls > 0 && line(`It went back ${falls === 1 ? "once" : `${falls} times`} after a fall`),
    ],
  );
}

function decision(gate) {
  const { recommendation, tuned, production, judged } = gate;
  const figure = (side) => (judged ? percent(side.reward) : fixed(side.reward));
  return [
    h(`p.verdict.${CHOICES[recommendation.choice]}`, recommendation.headline),
    tuned &&
      aside(
        `${candidateName(gate)} ${figure(tuned)}, production ${figure(production)}`,
        judged ? " of wins" : " in mean reward",
      ),
    h("p.small", recommendation.reason),
    gate.is_outdated &&
      h("p.warn", `It measured the weights after step ${gate.step}, which are not the run's best.`),
    gate.lost > 0 &&
      h(
        "p.failed",
        h(
          "a",
          { href: link(["gate"], { name: gate.name, show: "lost" }) },
          `${plural(gate.lost, "task")} lost to failures`,
        ),
      ),
  ];
}

function gate({ gate, measuring }) {
  let body = [
    aside("Not run yet. It tells you whether you can switch from production."),
    gate.command && command(gate.command),
  ];
  if (gate.unreadable) body = h("p.bad", "Its latest report cannot be read.");
  else if (gate.name) body = decision(gate);
  const { difference, money } = gate;
  const isPriced = money && money.before !== null && money.after !== null;
  return stage(
    "Gate",
    link(["gate"]),
    [measuringNow(measuring), body],
    [
      difference && line(`${plural(difference.tasks, "task")}, run by both`),
      isPriced && line(`Bill for 1,000 tasks: ${dollars(money.before)} → ${dollars(money.after)}`),
    ],
  );
}

/** Which checkpoint a plain `rftkit export` would take, and why. */
function exported({ run, export: chosen, evals, best }) {
  if (!chosen) return null;
  // The reasons end in advice to train again, which a run that is training has no need of.
  if (chosen.problem && run.live) return h("p.panel.exported", "There is nothing to export yet.");
  if (chosen.problem)
    return h(
      "p.panel.exported",
      h("strong", "Nothing to export"),
      withCode(`, as ${chosen.problem}.`),
    );
  let why = "They are the latest, and there is no validation to choose by.";
  if (best?.policy_step === chosen.policy_step) why = "They validated best.";
  else if (evals.length) why = "They validated best of those that are still kept.";
  return h(
    "div.panel.exported.row",
    h("span", h("strong", `Export takes the weights after step ${chosen.step}. `), why),
    command(chosen.command),
  );
}

export function story(data) {
  const stages = [base, warmStart, grpo, gate].map((each) => each(data));
  return [h("ol.story", { "aria-label": "Stages" }, stages), exported(data)];
}
