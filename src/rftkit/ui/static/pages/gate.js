// A gate's report as a decision: whether to switch, why, what it saves, and what to run next.

import { changed, go, here, link, remember } from "../address.js";
import { ask } from "../api.js";
import { chart, colour } from "../charts.js";
import {
  badge,
  facts,
  fixed,
  h,
  heading,
  number,
  percent,
  plural,
  select,
  signed,
  table,
} from "../dom.js";
import { agentTerm, term } from "../glossary.js";
import { alarmList, byCause, change, command, total } from "../parts.js";
import { CHOICES, candidateName, dollars, measuringNow } from "../verdicts.js";
import { sideColumns, sliceTable, taskList } from "./gate_tasks.js";

const VERDICTS = { pass: "good", fail: "bad", undecided: "warn" };
const WHEN = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };

const section = (title, ...body) =>
  h("section.panel.stack", { "aria-label": title }, h("h2", title), body);
const sentences = (all) => all.filter(Boolean).map((each) => h("p.breaks", each));
const when = (report) => new Date(1000 * report.made_at).toLocaleString(undefined, WHEN);

function titleOf(report) {
  if (report.unreadable) return `Unreadable: ${report.name}`;
  const subject = `${candidateName(report).toLowerCase()} after step ${report.step}`;
  return `${report.recommendation.headline}: ${subject}, ${when(report)}`;
}

/** A tab that was opened with no report named goes on to each newer one. A link keeps to its own. */
const isFollowing = (query) => !query.name || Boolean(history.state?.follows);

/** Puts the report's name in the address, so that a copy of it opens the same report for good. */
function nameInAddress({ name }) {
  const { query } = here();
  if (!isFollowing(query) || query.name === name) return;
  history.replaceState(
    { ...history.state, follows: true, replaced: query.name },
    "",
    changed({ name }),
  );
  remember();
}

function news({ name, reports }) {
  const newest = reports.at(-1);
  const notice = (text, report) =>
    h(
      "p.news",
      { role: "status" },
      h("strong", text),
      " ",
      h("a", { href: link(["gate"], { name: report.name }) }, titleOf(report)),
    );
  if (newest.name !== name) return notice("This is not the latest gate. The latest is:", newest);
  const replaced = reports.find((each) => each.name === history.state?.replaced);
  return (
    replaced &&
    notice("A newer gate has ended, and this is its report. Before, the page showed:", replaced)
  );
}

function decision(data) {
  const { headline, reason, choice } = data.recommendation;
  const outdated = `These are the weights after step ${data.step}, which are not the run's best.`;
  const warnings = [...data.warnings, data.is_outdated && outdated].filter(Boolean);
  return h(
    `section.panel.decision.${CHOICES[choice]}`,
    { "aria-label": "Decision" },
    h("div.row", h("h2", headline), badge(`gate: ${data.verdict}`, VERDICTS[data.verdict])),
    sentences([reason, ...data.remedies]),
    warnings.map((warning) => h("p.warning.breaks", h("strong", "Warning: "), warning)),
  );
}

const keptShare = ({ kept, handed_over: handed }) => kept / (kept + total(handed));

function headlines(data) {
  const { tuned, production, judged, cascade, money } = data;
  if (!tuned) return null;
  const compared = (title, read) => [
    title,
    change(read(production), read(tuned)),
    `production → ${candidateName(data).toLowerCase()}`,
  ];
  const isPriced = money && money.before !== null && money.after !== null;
  const isPassOrFail = [tuned, production].every((side) => side.success === side.reward);
  return facts(
    judged && ["Win rate", percent(tuned.reward), "against production"],
    !judged && !isPassOrFail && compared("Reward", (side) => number(side.reward)),
    tuned.success !== null && compared("Success", (side) => percent(side.success)),
    cascade?.kept + total(cascade?.handed_over ?? {}) > 0 && [
      "Calls kept",
      percent(keptShare(cascade)),
      `at a confidence of ${cascade.confidence}`,
    ],
    money && [
      "Bill for 1,000 tasks",
      isPriced ? change(dollars(money.before), dollars(money.after)) : "Unknown",
      isPriced &&
        money.after < money.before && [
          `${number(100 - (100 * money.after) / money.before, 0)}% less`,
          data.recommendation.choice === "wait" && ", if you switched",
        ],
    ],
    isPriced && [
      "Server pays for itself at",
      money.break_even === null ? "Never" : number(money.break_even),
      [
        money.break_even !== null && "tasks a month, ",
        `if it costs $${number(money.server_cost)} a month`,
      ],
    ],
  );
}

/** The difference with its bounds, on a line that shows the margin and production's level. */
function interval({ difference: { mean, low, high }, margin, verdict }) {
  const [least, most] = [Math.min(low, -margin), Math.max(high, 0)];
  const room = 0.25 * (most - least) || 1;
  const at = (value) => `${(100 * (value - least + room)) / (most - least + 2 * room)}%`;
  const part = (name, from, to, ...text) =>
    h(`div.${name}`, { style: { "--from": at(from), "--to": at(to) } }, text);
  return [
    h(
      "p",
      "The bar is where the ",
      term("Difference", "difference from production"),
      " lies. To pass, all of it must be to the right of the margin.",
    ),
    h(
      "div.interval",
      { "aria-hidden": "true" },
      part("beyond", least - room, -margin, h("span", `margin ${number(-margin)}`)),
      part("level", 0, 0, h("span", "production")),
      part(`bounds.${VERDICTS[verdict]}`, low, high),
      part(`mean.${VERDICTS[verdict]}`, mean, mean),
    ),
  ];
}

function why(data) {
  if (!data.difference) return null;
  return section(
    "Why",
    interval(data),
    sentences([data.evidence, data.cascade_hint]),
    data.advice.length > 0 &&
      h(
        "ul.breaks",
        data.advice.map((each) => h("li", each)),
      ),
  );
}

function next({ recommendation: { actions } }) {
  const item = (action) => h("li", h("p", action.text), command(action.command));
  return section("What to do next", h("ol.actions", actions.map(item)));
}

function measured(data) {
  const { run, difference, cascade, step } = data;
  let ours = `${run.model} after step ${step} of this run`;
  if (data.endpoint) ours = `the model deployed at ${data.endpoint}`;
  else if (!data.policy_step) ours = `${run.model}, which this run had not yet trained`;
  if (cascade) ours += ", with production answering the calls that it was unsure of";
  const source = data.production?.source ?? data.against;
  const theirs = source === "production" ? "the agent as it is deployed" : `the agent on ${source}`;
  const lost = link(["gate"], { name: data.name, show: "lost" });
  const tasks = difference
    ? `Both finished ${plural(difference.tasks, `${data.split} task`)}`
    : "No task was run";
  return section(
    "What was measured",
    h("p.breaks", h("strong", `${candidateName(data)}: `), `${ours}.`),
    h("p.breaks", h("strong", "Production: "), `${theirs}.`),
    h(
      "p",
      `${tasks}, on ${when(data)}. `,
      data.judged && "A judge compared their conversations. ",
      data.lost > 0 && [
        h("a", { href: lost }, `${plural(data.lost, "task")} lost to failures`),
        ` ${data.lost > 1 ? "are" : "is"} not in the figures. `,
      ],
      data.left_out,
    ),
    data.money?.unknown && sentences([data.money_sentence]),
    data.tuned && table(["Figure", ...sideColumns(data)], figures(data)),
  );
}

function figures({ name, tuned, production, judged }) {
  const row = (title, read) => [term(title), read(tuned), read(production)];
  const metric = (each) => [
    agentTerm(each),
    ...[tuned, production].map(({ metrics, metric_rollouts: covered }) => [
      number(metrics[each]),
      Object.hasOwn(covered, each) && h("div.muted.small", plural(covered[each], "rollout")),
    ]),
  ];
  const names = new Set([tuned, production].flatMap(({ metrics }) => Object.keys(metrics)));
  const tokens = (count) => (count === null ? "unknown" : number(count, 0));
  const href = link(["gate"], { name, show: "failed" });
  const failed = (counts) => (total(counts) ? h("a.wraps", { href }, byCause(counts)) : "0");
  return [
    row(judged ? "Win rate" : "Reward", (side) => fixed(side.reward)),
    ...(tuned.success === null ? [] : [row("Success", (side) => percent(side.success))]),
    ...[...names].map(metric),
    row("Prompt tokens", (side) => tokens(side.prompt_tokens)),
    row("Completion tokens", (side) => tokens(side.completion_tokens)),
    row("Seconds, median", (side) => number(side.median_seconds, 2, 2)),
    row("Seconds, 95th percentile", (side) => number(side.p95_seconds, 2, 2)),
    row("Misses", (side) => failed(side.misses)),
    row("Environment failures", (side) => failed(side.environment_failures)),
  ];
}

/** Success against production's bill, or against its share of the calls if it has no price. */
function cascadeChart({ curve, cascade, tuned, production, money, judged }) {
  const isPriced = money?.before > 0 && money.after !== null;
  const hasSuccess = curve[0].success !== null && tuned?.success !== null;
  const height = (each) => (hasSuccess ? each.success : each.reward);
  const across = (point) => (isPriced ? point.bill : 1 - point.kept);
  const estimates = (points) => points.map((point) => [across(point), height(point)]);
  const chosen = curve.filter(({ confidence }) => confidence === cascade.confidence);
  const series = [
    { label: "thresholds, on validation tasks", colour: colour(0), points: estimates(curve) },
    { label: "the chosen threshold", colour: colour(1), points: estimates(chosen), ringed: true },
  ];
  const alone = isPriced ? money.before : 1;
  const together = isPriced ? money.after : 1 - keptShare(cascade);
  if (tuned && Number.isFinite(together))
    series.push(
      {
        label: "the cascade, on test tasks",
        colour: colour(2),
        points: [[together, height(tuned)]],
        unjoined: true,
      },
      {
        label: "production, on test tasks",
        colour: colour(7),
        points: [[alone, height(production)]],
        unjoined: true,
      },
    );
  const format = isPriced ? dollars : percent;
  const name = (x) => {
    const point = curve.find((each) => across(each) === x);
    return point ? `${format(x)} at a confidence of ${point.confidence}` : format(x);
  };
  const subject = hasSuccess ? "success" : judged ? "win rate" : "reward";
  const against = isPriced
    ? "production's bill for 1,000 tasks"
    : "production's share of the calls";
  const widest = Math.max(alone, together || 0);
  return chart({
    title: "The cascade's curve",
    note: `${subject} against ${against}`,
    series,
    dots: true,
    format: hasSuccess || judged ? percent : undefined,
    x: { name, format, by: isPriced ? "bill" : "share" },
    range: [-0.02 * widest, 1.02 * widest],
  });
}

function cascadePart(data) {
  const { curve, cascade } = data;
  if (!curve.length) return null;
  const hasSuccess = curve[0].success !== null;
  const row = (point) => [
    [
      String(point.confidence),
      " ",
      point.confidence === cascade.confidence && badge("chosen", "good"),
    ],
    percent(point.kept),
    hasSuccess ? percent(point.success) : fixed(point.reward),
    signed(point.difference, 3),
    dollars(point.bill),
  ];
  const columns = [
    "Confidence",
    "number|Calls kept",
    `number|${hasSuccess ? "Success" : "Reward"}`,
    "optional.number|Against production",
    "number|Estimated bill",
  ];
  const handed = total(cascade.handed_over) > 0 && [
    term("Handed over", "Calls handed over"),
    ` to production on the test tasks: ${byCause(cascade.handed_over)}.`,
  ];
  return h(
    "div.stack.large",
    cascadeChart(data),
    sentences([handed]),
    h(
      "details",
      h("summary", `The thresholds, from ${plural(cascade.calibration_tasks, "validation task")}`),
      table(columns, curve.map(row)),
    ),
  );
}

function noReport(data) {
  return section(
    "No gate has been run",
    h(
      "p",
      "The gate runs your agent on held-out tasks, with the tuned model and as it runs in production, and says whether you can switch. Its margin is the mean reward that you can afford to lose. Check that this names the run's own config:",
    ),
    command(data.command),
  );
}

function unreadable(data) {
  return h(
    "section.panel.decision.bad",
    { "aria-label": "Decision" },
    h("h2", "This report cannot be read"),
    sentences([data.unreadable, "It may overrule any earlier verdict, so run the gate again."]),
    command(data.command),
  );
}

export const gate = {
  tab: "Gate",
  load(query) {
    const { page, show, slice } = query;
    return ask("gate", { name: isFollowing(query) ? null : query.name, page, show, slice });
  },
  draw(data, query) {
    const running = [measuringNow(data.measuring), alarmList(data.measuring?.alarms ?? [])];
    if (!data.name) return [heading("Gate"), running, noReport(data)];
    nameInAddress(data);
    const options = data.reports.toReversed().map((each) => [each.name, titleOf(each)]);
    const choose = (name) => go(link(["gate"], { name }));
    const top = [
      h(
        "div.heading",
        h("h1", "Gate"),
        options.length > 1 && select("Report", data.name, options, choose),
      ),
      running,
      news(data),
    ];
    if (data.unreadable) return [top, unreadable(data)];
    return [
      top,
      decision(data),
      headlines(data),
      h("div.halves", why(data), next(data)),
      h("div.halves", measured(data), cascadePart(data)),
      sliceTable(data),
      data.tuned && taskList(data, query),
    ];
  },
};
