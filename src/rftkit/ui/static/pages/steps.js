// The list of steps, a step's groups, and a group's rollouts side by side.

import { ask, link } from "../address.js";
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
import { alarmList, explainOutcome, outcomeBadge, pager, taskPanel } from "../parts.js";
import { score, sideBySide } from "../talk.js";

const STEPS_A_PAGE = 100;
const COLUMNS = [
  "Step",
  "number|Reward",
  "Groups",
  "optional.number|Loss",
  "optional.number|Entropy",
  "optional.number|Tokens",
  "optional.number|Time",
  "optional.number|Failures",
  "number|Alarms",
];

const OUTCOMES = ["trained", "flat", "failed"];

const counted = (counts) =>
  OUTCOMES.filter((name) => counts[name])
    .map((name) => `${counts[name]} ${name}`)
    .join(", ");
const spread = ({ mean, deviation }) =>
  mean !== null && `mean ${number(mean)} ± ${number(deviation)}`;

function row(each) {
  const part = (outcome) =>
    h(`i.${outcome}`, { style: { "flex-grow": each.groups[outcome] ?? 0 } });
  const failures = sum(Object.values(each.failures));
  return [
    h("a.stop.strong", { href: link(["step", each.step]) }, `Step ${each.step}`),
    fixed(each.reward_mean),
    h(
      "div.row.tight",
      h("span.shares", { title: counted(each.groups) }, OUTCOMES.map(part)),
      h("span.muted.optional", counted(each.groups)),
    ),
    fixed(each.metrics.loss),
    fixed(each.metrics.entropy),
    number(each.trained_tokens),
    duration(each.seconds),
    failures ? badge(number(failures), "bad") : "–",
    each.warnings ? badge(each.warnings, "warn") : "–",
  ];
}

export const steps = {
  tab: "Steps",
  load: () => ask("overview"),
  live: ({ run }) => run.live,
  draw({ run, steps }, query) {
    const page = Number(query.page) || 0;
    const rows = steps.toReversed().slice(page * STEPS_A_PAGE, (page + 1) * STEPS_A_PAGE);
    const next = h("a.button", { href: link(["step", run.steps + 1]) }, "Watch the next step");
    return [
      heading("Steps", { beside: run.live && run.model && next }),
      rows.length ? table(COLUMNS, rows.map(row)) : empty("No step has finished."),
      pager(page, Math.ceil(steps.length / STEPS_A_PAGE)),
    ];
  },
};

function tile(rollout, outcome) {
  const lead = rollout.advantage ?? rollout.advantages?.[0];
  const unused = outcome && !("reward" in rollout);
  return h(
    `a.tile.${tone(lead)}.${unused ? "unused" : ""}`,
    { href: link(["rollout", rollout.id]) },
    h("div.row", score(rollout), unused && badge("left out")),
    rollout.replies.map((reply) => h("div.text.clamp", reply || h("span.muted", "An empty reply"))),
    rollout.failure && h("div.text.clamp.bad", rollout.failure.error),
    h("div.muted.small", `${plural(rollout.turns, "turn")} · ${plural(rollout.tokens, "token")}`),
  );
}

function groupPanel(each) {
  return h(
    "section.panel.group",
    h(
      "div.row",
      h("h2", h("a.stop", { href: link(["group", each.number]) }, `Group ${each.number}`)),
      outcomeBadge(each.outcome),
      h("span.muted", spread(each)),
    ),
    h("p.text.clamp", each.rollouts[0].prompt),
    h(
      "div.tiles",
      each.rollouts.map((rollout) => tile(rollout, each.outcome)),
    ),
  );
}

export const step = {
  tab: "Steps",
  load: ({ page }, step) => ask("step", { step, page }),
  live: ({ run, record }) => run.live && !record,
  draw({ run, step, record, alarms, groups, pages }, query) {
    const metric = (title, name) => name in record.metrics && [title, number(record.metrics[name])];
    return [
      heading(`Step ${step}`, {
        trail: [["Steps", link(["steps"])]],
        previous: step > 1 && link(["step", step - 1]),
        next: step < run.steps + run.live && link(["step", step + 1]),
        beside:
          !record && badge(run.live ? "in progress" : "never finished", run.live ? "live" : "warn"),
      }),
      record &&
        facts(
          ["Reward", number(record.reward_mean)],
          ["Groups", sum(Object.values(record.groups)), counted(record.groups)],
          metric("Loss", "loss"),
          metric("Entropy", "entropy"),
          ["Trained tokens", number(record.trained_tokens)],
          ["Time", duration(record.seconds)],
        ),
      alarmList(alarms, { withSteps: false }),
      groups.length
        ? [
            h(
              "p.muted",
              "Each rollout shows its reward and its first and last reply. Open a group to read them side by side.",
            ),
            groups.map(groupPanel),
          ]
        : empty("No rollout has begun."),
      pager(Number(query.page) || 0, pages),
    ];
  },
};

export const group = {
  tab: "Steps",
  load: ({ page }, group) => ask("group", { group, page }),
  live: ({ run, outcome }) => run.live && !outcome,
  draw(data, query) {
    const beside = (by) => {
      const sibling = data.siblings[data.siblings.indexOf(data.number) + by];
      return sibling !== undefined && link(["group", sibling]);
    };
    const everywhere = link(["rollouts"], { task: data.rollouts[0]?.slot.task_id });
    return [
      heading(`Group ${data.number}`, {
        trail: [
          ["Steps", link(["steps"])],
          [`Step ${data.step}`, link(["step", data.step])],
        ],
        previous: beside(-1),
        next: beside(1),
        beside: [outcomeBadge(data.outcome), h("span.muted", spread(data))],
      }),
      h(
        "p.muted",
        explainOutcome(data.outcome),
        " ",
        h("a", { href: everywhere }, "See this task at every step."),
      ),
      taskPanel(data.task),
      sideBySide(data.rollouts),
      pager(Number(query.page) || 0, data.pages),
    ];
  },
};
