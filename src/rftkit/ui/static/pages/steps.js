// The list of steps, a step's groups, and a group's rollouts side by side.

import { link, linkBack } from "../address.js";
import { ask } from "../api.js";
import {
  badge,
  duration,
  empty,
  facts,
  fixed,
  h,
  heading,
  number,
  plural,
  sum,
  table,
  tone,
} from "../dom.js";
import { agentTerm, term } from "../glossary.js";
import {
  agentMetrics,
  alarmList,
  byCause,
  explainOutcome,
  failureKinds,
  isGrpo,
  outcomeBadge,
  pager,
  taskPanel,
  tokenCount,
  total,
} from "../parts.js";
import { isLeftOut, score, sideBySide } from "../talk.js";

const SUPERVISED = "A step of the warm start trains on transcripts, and has no rollouts.";
const COLUMNS = [
  "Step",
  "number|Reward",
  "Groups",
  "optional.number|Movement",
  "optional.number|Lessons",
  "optional.number|Loss",
  "optional.number|Held-out loss",
  "optional.number|Entropy",
  "optional.number|Tokens",
  "optional.number|Time",
  "optional.number|Misses",
  "optional.number|Environment failures",
  "optional.number|Other failures",
  "number|Alarms",
];

const OUTCOMES = ["trained", "flat", "failed"];

const counted = (counts) =>
  OUTCOMES.filter((name) => counts[name])
    .map((name) => `${counts[name]} ${name}`)
    .join(", ");
const spread = ({ mean, deviation }) =>
  mean !== null && `mean ${number(mean)} ± ${number(deviation)}`;

const wentBack = (step) => step.went_back_to !== null && `went back to step ${step.went_back_to}`;

function row(each) {
  const part = (outcome) =>
    h(`i.${outcome}`, { style: { "flex-grow": each.groups[outcome] ?? 0 } });
  const { misses, environment, other } = failureKinds(each);
  const failed = (counts, colour) => (total(counts) ? badge(number(total(counts)), colour) : "–");
  return [
    h("a.stop.strong", { href: link(["step", each.step]) }, `Step ${each.step}`),
    fixed(each.reward_mean),
    each.supervised || wentBack(each)
      ? badge(wentBack(each) || "warm start")
      : h(
          "div.row.tight",
          h("span.shares", { title: counted(each.groups) }, OUTCOMES.map(part)),
          h("span.muted.optional", counted(each.groups)),
        ),
    fixed(each.metrics.movement),
    number(each.metrics.lessons || null),
    fixed(each.metrics.loss ?? each.metrics.supervised_loss),
    fixed(each.metrics.supervised_held_out_loss),
    fixed(each.metrics.entropy),
    number(each.trained_tokens),
    duration(each.seconds),
    failed(misses, "bad"),
    failed(environment, "warn"),
    failed(other, "bad"),
    each.warnings ? badge(each.warnings, "warn") : "–",
  ];
}

export const steps = {
  tab: "Steps",
  load: ({ page }) => ask("steps", { page }),
  draw({ run, steps, pages }, query) {
    const words = run.live ? "Watch the next step" : "Open the unfinished step";
    const next = run.next_step && h("a.button", { href: link(["step", run.next_step]) }, words);
    const rows = steps.map(row);
    // A column that no step on this page has a figure for is left out.
    const isUsed = (_, n) => rows.some((cells) => cells[n] !== "–");
    const used = rows.map((cells) => cells.filter(isUsed));
    return [
      heading("Steps", { beside: next }),
      rows.length ? table(COLUMNS.filter(isUsed), used) : empty("No step has finished."),
      pager(Number(query.page) || 0, pages),
    ];
  },
};

/** `firstRound` is the size of a group's first round, if only that counts in the step's reward. */
function tile(rollout, outcome, firstRound) {
  const lead = rollout.advantage ?? rollout.advantages?.[0];
  const about = [plural(rollout.turns, "turn"), tokenCount(rollout.tokens)];
  if (firstRound) about.push(rollout.slot.index < firstRound ? "first round" : "later round");
  return h(
    `a.tile.${tone(lead)}.${isLeftOut(rollout, outcome) ? "unused" : ""}`,
    { href: link(["rollout", rollout.id]) },
    h("div.row", score(rollout, outcome)),
    rollout.replies.map((reply) => h("div.text.clamp", reply || h("span.muted", "An empty reply"))),
    rollout.failure && h("div.text.clamp.bad", rollout.failure.error),
    h("div.muted.small", about.join(" · ")),
  );
}

function teacherLink({ teacher }) {
  if (!teacher) return null;
  const result = { true: "passed", false: "did not pass", null: "failed" }[teacher.passed];
  return h(
    "a",
    { href: link(["rollout", teacher.id]) },
    `The teacher ran this task, and ${result}`,
  );
}

function groupPanel(each, firstRound) {
  return h(
    "section.panel.group",
    h(
      "div.row",
      h("h2", h("a.stop", { href: link(["group", each.number]) }, `Group ${each.number}`)),
      outcomeBadge(each.outcome),
      h("span.muted", spread(each)),
      teacherLink(each),
    ),
    h("p.text.clamp", each.rollouts[0].prompt),
    h(
      "div.tiles",
      each.rollouts.map((rollout) => tile(rollout, each.outcome, firstRound)),
    ),
  );
}

/** Whether the trainer is at work on a step of the warm start, which has no rollouts to show it. */
const isTraining = ({ run, is_warming: isWarming }) =>
  isWarming && run.live && ["teaching", "training"].includes(run.status);

function progress(data) {
  if (!data.pages && !isTraining(data)) return badge("not begun");
  return data.run.live ? badge("in progress", "live") : badge("never finished", "warn");
}

function withoutRollouts(data) {
  const { record, run } = data;
  if (record && wentBack(record)) {
    const compared = link(["validation"], { before: record.went_back_to, after: record.step - 1 });
    return [
      `Validation had fallen, so the run ${wentBack(record)}, and on with smaller updates.`,
      h("a", { href: compared }, "See the tasks that got worse."),
    ];
  }
  if (!record && isTraining(data) && run.status === "teaching")
    return [
      "The teacher is writing the transcripts that this step will train on.",
      h("a", { href: link(["rollouts"], { split: "teacher" }) }, "Read its rollouts."),
    ];
  return (record ? record.supervised : data.is_warming) ? SUPERVISED : "No rollout has begun.";
}

function failureFacts(counts) {
  const kinds = failureKinds(counts);
  const failed = (title, counts) => total(counts) > 0 && [title, total(counts), byCause(counts)];
  return [
    failed("Misses", kinds.misses),
    failed("Environment failures", kinds.environment),
    failed("Other failures", kinds.other),
  ].filter(Boolean);
}

function movement({ movement: moved, movement_target: target, kept = 1 }) {
  if (moved === undefined) return null;
  const remarks = [target !== undefined && `target ${number(target)}`];
  if (kept < 1) remarks.push(kept ? "after shrinking" : "too far, so undone");
  return ["Movement", number(moved), remarks.filter(Boolean).join(", ")];
}

function lessons({ lessons: taught, stuck_groups: stuck }) {
  return stuck > 0 && ["Lessons", number(taught), `for ${plural(stuck, "group")} with no success`];
}

function figures({ record, rewards, metric_rollouts: covered }) {
  const { metrics } = record;
  const metric = (title, name) => name in metrics && [title, number(metrics[name])];
  const rounds = rewards?.first_round ? "first-round rollout" : "rollout";
  return facts(
    isGrpo(record) && [
      "Reward",
      number(record.reward_mean),
      rewards && `mean of ${plural(rewards.counted, rounds)}`,
    ],
    isGrpo(record) && ["Groups", sum(Object.values(record.groups)), counted(record.groups)],
    ...failureFacts(record),
    ...agentMetrics(metrics).map(([name, mean]) => [
      agentTerm(name),
      number(mean),
      Object.hasOwn(covered, name) ? `mean of ${plural(covered[name], "rollout")}` : "mean",
    ]),
    movement(metrics),
    lessons(metrics),
    metric("Loss", record.supervised ? "supervised_loss" : "loss"),
    metric("Held-out loss", "supervised_held_out_loss"),
    metric("Epochs", "supervised_epochs"),
    metric("Entropy", "entropy"),
    ["Trained tokens", number(record.trained_tokens)],
    ["Time", duration(record.seconds)],
  );
}

function rounds(rewards) {
  if (!rewards?.first_round) return null;
  return h(
    "p.rounds",
    `The step's reward counts only the first ${rewards.first_round} rollouts of each group. More `,
    "are run only where those teach nothing and have not succeeded, so hard tasks would weigh too ",
    `much. Training uses all ${number(rewards.count)}, whose mean is ${number(rewards.mean)}.`,
  );
}

export const step = {
  tab: "Steps",
  load: ({ page }, { names: [step] }) => ask("step", { step, page }),
  settled: ({ run, step }) => step < run.steps,
  draw(data, query) {
    const { run, step, record, rewards, groups } = data;
    const soFar = record ? [] : failureFacts(data.so_far);
    return [
      heading(`Step ${step}`, {
        trail: [["Steps", linkBack(["steps"])]],
        previous: step > 1 && link(["step", step - 1]),
        next: step < (run.next_step ?? run.steps) && link(["step", step + 1]),
        beside: !record && progress(data),
      }),
      record ? figures(data) : soFar.length > 0 && facts(...soFar),
      rounds(rewards),
      alarmList(data.alarms, { withSteps: false }),
      groups.length
        ? [
            h(
              "p.muted",
              "Each rollout shows its reward, its ",
              term("Advantage", "advantage"),
              ", and its first and last reply. Open a group to read them side by side.",
            ),
            groups.map((each) => groupPanel(each, rewards?.first_round)),
          ]
        : empty(withoutRollouts(data)),
      pager(Number(query.page) || 0, data.pages),
    ];
  },
};

export const group = {
  tab: "Steps",
  load: ({ page }, { names: [group] }) => ask("group", { group, page }),
  settled: ({ outcome }) => outcome,
  draw(data, query) {
    const beside = (by) => {
      const sibling = data.siblings[data.siblings.indexOf(data.number) + by];
      return sibling !== undefined && link(["group", sibling]);
    };
    const everywhere = link(["rollouts"], { task: data.rollouts[0]?.slot.task_id });
    return [
      heading(`Group ${data.number}`, {
        trail: [
          ["Steps", linkBack(["steps"])],
          [`Step ${data.step}`, linkBack(["step", data.step])],
        ],
        previous: beside(-1),
        next: beside(1),
        beside: [
          outcomeBadge(data.outcome),
          h("span.muted", term("Advantage", spread(data) || "")),
          teacherLink(data),
        ],
      }),
      h(
        "p.muted",
        explainOutcome(data.outcome),
        " ",
        h("a", { href: everywhere }, "See this task at every step."),
      ),
      taskPanel(data.task),
      sideBySide(data.rollouts, { outcome: data.outcome }),
      pager(Number(query.page) || 0, data.pages),
    ];
  },
};
