import { address, changed, go, here } from "../address.js";
import { ask } from "../api.js";
import { sparkline } from "../charts.js";
import { badge, empty, h, heading, number, plural, table } from "../dom.js";
import { validationTrend } from "../parts.js";
import { statusBadge } from "../status.js";

const COLUMNS = [
  "tick|",
  "Run",
  "Status",
  "optional.number|Steps",
  "optional|Training reward",
  "number.trend|Validation, first → latest",
  "optional.number|Rollouts",
  "optional.number|Alarms",
  "optional.number|Started",
];

function row(run, onchange) {
  if (run.error) {
    return ["", [h("strong", run.name), h("div.muted", run.error)], statusBadge(run), ...Array(6)];
  }
  const checked = here().runs.includes(run.name);
  const label = `Compare ${run.name}`;
  const [figures, remark] = run.best ? validationTrend(run.before, run.latest, run.best) : ["–"];
  const when = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  return [
    h("input", { type: "checkbox", value: run.name, checked, onchange, "aria-label": label }),
    [
      h("a.stop.strong", { href: address(["run", run.name]) }, run.name),
      h("div.muted.breaks.optional", run.model),
    ],
    statusBadge(run),
    [number(run.steps), run.planned > run.steps && h("span.muted", ` / ${number(run.planned)}`)],
    h(
      "div.row.tight",
      run.rewards.length > 1 && sparkline(run.rewards),
      number(run.rewards.at(-1)),
    ),
    [figures, remark && h("div.muted.small", remark)],
    number(run.rollouts),
    run.alarming_steps ? badge(plural(run.alarming_steps, "step"), "warn") : "–",
    run.started_at ? new Date(1000 * run.started_at).toLocaleString(undefined, when) : "–",
  ];
}

export const runs = {
  load: () => ask("runs"),
  runs: ({ runs }) => runs,
  draw({ runs }) {
    const ticked = () => [...document.querySelectorAll("td :checked")].map((box) => box.value);
    const onchange = () => go(changed({ run: ticked() }));
    const all = runs.filter((run) => !run.error).map((run) => run.name);
    const wanted = here().runs.filter((name) => all.includes(name));
    const chosen = wanted.length ? wanted : all;
    const text = wanted.length ? `Compare ${chosen.length}` : "Compare all";
    const compare = h("a.button.primary", { href: address(["compare"], { run: chosen }) }, text);
    const newest = runs.toSorted((a, b) => (b.started_at ?? 0) - (a.started_at ?? 0));
    return [
      heading("Runs", { beside: all.length > 1 && compare }),
      runs.length
        ? table(
            COLUMNS,
            newest.map((run) => row(run, onchange)),
          )
        : empty("No run has begun here yet. This page will show it when it does."),
    ];
  },
};
