// A run at a glance, and several runs compared.

import { address, here, link } from "../address.js";
import { ask } from "../api.js";
import { colour, swatch } from "../charts.js";
import { curves, keysOf } from "../curves.js";
import {
  clock,
  duration,
  empty,
  facts,
  h,
  heading,
  number,
  percent,
  plural,
  sum,
  table,
} from "../dom.js";
import { alarmList, change, isGrpo, onTasks, validationTrend } from "../parts.js";
import { statusBadge } from "../status.js";
import { story } from "../story.js";

const FIRST_ALARMS = 2;
const RECENT_STEPS = 5;

/** Those that have not been raised for some steps are folded away. */
function alarms(all, run) {
  const isRecent = ({ steps }) => steps[0] > run.steps - RECENT_STEPS;
  const first = all.filter(isRecent).slice(0, FIRST_ALARMS);
  const rest = all.slice(first.length);
  const summary = h("summary", plural(rest.length, "earlier alarm"));
  return [alarmList(first), rest.length > 0 && h("details", summary, alarmList(rest))];
}

function success(evals) {
  const [before, latest] = [evals[0], evals.at(-1)];
  const share = h(
    `span.${latest.pass_at_1 < before.pass_at_1 ? "bad" : ""}`,
    percent(latest.pass_at_1),
  );
  const failing = link(["validation"], { after: latest.step, result: "failing" });
  return [
    "Success",
    evals.length > 1 ? change(percent(before.pass_at_1), share) : share,
    [
      onTasks(latest),
      latest.pass_at_1 < 1 && [", ", h("a.whole", { href: failing }, "see failing")],
    ],
  ];
}

function time({ run, steps, started_at: started, last_active: ended, paused_seconds: paused }) {
  if (!started || (!run.live && ended < started)) return null;
  const pace =
    steps.length > 0 && `${duration(sum(steps.map((step) => step.seconds)) / steps.length)} a step`;
  const pause = paused >= 60 && `not counting a pause of ${duration(paused)}`;
  return [
    "Time",
    run.live ? clock(started + paused) : duration(ended - started - paused),
    [pace, pause].filter(Boolean).join(", "),
  ];
}

function headline(data) {
  const { run, steps, evals, best, totals } = data;
  const trained = steps.filter(isGrpo);
  const tokens = totals?.judge_prompt_tokens + totals?.judge_completion_tokens;
  return facts(
    best && [
      "win_rate" in best.metrics ? "Wins against the base model" : "Validation reward",
      ...validationTrend(evals[0], evals.at(-1), best),
    ],
    evals.at(-1)?.pass_at_1 != null && success(evals),
    trained.length > 0 && [
      "Training reward",
      change(number(trained[0].reward_mean), number(trained.at(-1).reward_mean)),
      "first and latest step",
    ],
    [
      "Steps",
      [number(run.steps), run.planned > run.steps && h("span.muted", ` / ${number(run.planned)}`)],
      plural(steps.at(-1)?.policy_step ?? 0, "update"),
    ],
    [
      "Rollouts",
      number(run.rollouts),
      `${plural(sum(steps.map((step) => step.trained_tokens)), "token")} trained`,
    ],
    time(data),
    tokens && [
      "Judge tokens",
      number(tokens),
      totals.judge_cost && `$${number(totals.judge_cost, 4, 2)}`,
    ],
  );
}

function ending({ run, error, stop_reason: reason }) {
  if (reason && !error)
    return h(
      "div.message",
      h("div.role", `It ended early, after step ${run.steps}`),
      h("div.text", reason),
    );
  const killed =
    run.status === "killed" && "Its process ended without warning. Run the same command to go on.";
  return (
    (error || killed) &&
    h(
      "div.message.error",
      h("div.role", `The run ${error ? "failed" : "was killed"}`),
      h("div.text", error || killed),
    )
  );
}

const setting = (value) => h("code.breaks", value === undefined ? "–" : String(value));

export const overview = {
  tab: "Overview",
  load: () => ask("overview"),
  draw(data, query) {
    const config = Object.entries(data.config).map(([key, value]) => [
      h("code", key),
      setting(value),
    ]);
    const untrained = empty(
      "Nothing has been trained in this run. ",
      h("a", { href: link(["rollouts"]) }, "Read its rollouts."),
    );
    const hasBegun = data.started_at || data.run.steps > 0;
    return [
      heading(data.run.name, { beside: h("span.muted.breaks", data.run.model) }),
      ending(data),
      alarmList([...(data.measuring?.alarms ?? []), ...data.phase_alarms]),
      hasBegun && story(data),
      headline(data),
      alarms(data.alarms, data.run),
      hasBegun ? curves([data], query) : untrained,
      config.length > 0 && h("details", h("summary", "Config"), table(["Key", "Value"], config)),
    ];
  },
};

export const compare = {
  async load() {
    const gone = [];
    // A run that has been deleted or damaged must not take the others with it.
    const read = (run) =>
      ask("curves", { run }).catch((error) => {
        if (![404, 500].includes(error.status)) throw error;
        gone.push(`${run} is left out. ${error.message}`);
      });
    const runs = await Promise.all(here().runs.map(read));
    return { runs: runs.filter(Boolean), gone: gone.sort() };
  },
  runs: ({ runs }) => runs.map(({ run }) => run),
  draw({ runs, gone }, query) {
    const top = [
      heading("Compare runs", { trail: [["Runs", address([], { run: here().runs })]] }),
      gone.map((each) => h("p.warn.breaks", each)),
    ];
    if (!runs.length) return [top, empty("Tick some runs in the list.")];
    const differs = (key) => new Set(runs.map(({ config }) => String(config[key]))).size > 1;
    const differences = keysOf(runs, "config")
      .filter(differs)
      .map((key) => [h("code", key), ...runs.map(({ config }) => setting(config[key]))]);
    const trend = ([figures, remark]) => [figures, h("div.muted.small", remark)];
    const row = ({ run, steps, evals, best }, n) => [
      h(
        "a.stop.strong.row.tight",
        { href: address(["run", run.name]) },
        swatch(colour(n)),
        run.name,
      ),
      statusBadge(run),
      number(run.steps),
      number(steps.at(-1)?.reward_mean),
      best ? trend(validationTrend(evals[0], evals.at(-1), best)) : "–",
    ];
    const named = ({ run: { name }, alarms }) =>
      alarms.map((alarm) => ({
        ...alarm,
        run: { name, link: (parts, values) => address(["run", name, ...parts], values) },
      }));
    const raised = runs.flatMap(named);
    return [
      top,
      table(
        [
          "Run",
          "Status",
          "number.optional|Steps",
          "number.optional|Latest reward",
          "number.trend|Validation, first → latest",
        ],
        runs.map(row),
      ),
      curves(runs, query),
      h("h2", "Config that differs"),
      differences.length
        ? table(["Key", ...runs.map(({ run }) => `|${run.name}`)], differences)
        : empty("None"),
      raised.length > 0 && [h("h2", "Alarms"), alarmList(raised)],
    ];
  },
};
