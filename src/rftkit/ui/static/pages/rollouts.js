// Filters and text search. A search goes on asking until it has a page of matches.

import { ask, changed, go, link } from "../address.js";
import { badge, empty, fill, h, heading, number, plural, select, table } from "../dom.js";
import { rewardOf, shortId, stateOf } from "../parts.js";

const PAGE = 50;
const FILTERS = ["q", "split", "step", "task", "outcome", "min", "max", "order"];
const COLUMNS = [
  "Rollout",
  "number|Reward",
  "optional.half|Task",
  "half|Reply",
  "optional.number|Turns",
  "optional.number|Tokens",
];

const filtersOf = (query) => Object.fromEntries(FILTERS.map((name) => [name, query[name]]));

function row(rollout) {
  const { slot, match, failure } = rollout;
  const found = match && [
    badge(match.where),
    " ",
    match.parts[0],
    h("mark", match.parts[1]),
    match.parts[2],
  ];
  return [
    [
      h("a.stop", { href: link(["rollout", rollout.id]) }, h("code", shortId(rollout.id))),
      slot && h("div.muted.small.whole", `${slot.split}, step ${slot.step}`),
    ],
    [
      h("b", number(rewardOf(rollout))),
      rollout.score !== null && h("div.muted.small", `judge ${number(rollout.score)}`),
    ],
    h("div.clamp.breaks.muted", rollout.prompt),
    h("div.clamp.breaks", stateOf(rollout), " ", found || failure?.error || rollout.replies.at(-1)),
    rollout.turns,
    number(rollout.tokens),
  ];
}

function filters(query, causes) {
  const form = h("form.filters");
  const apply = (values) => go(changed({ ...Object.fromEntries(new FormData(form)), ...values }));
  const input = (label, name, attributes) =>
    h(
      `label.field.${name}`,
      h("span", label),
      h("input", { name, value: query[name], ...attributes }),
    );
  const choice = (label, name, options) =>
    select(label, query[name], options, (value) => apply({ [name]: value }));
  const decimal = { type: "number", step: "any" };
  const outcomes = [
    ["", "Any"],
    ["rewarded", "Rewarded"],
    ["unrewarded", "Without a reward"],
    ["pending", "Running"],
  ];
  form.onsubmit = (event) => {
    event.preventDefault();
    apply();
  };
  fill(
    form,
    input("Text", "q", {
      type: "search",
      maxlength: 500,
      placeholder: "Messages, tool calls, errors, tasks",
    }),
    choice("Split", "split", [
      ["", "Both"],
      ["train", "Train"],
      ["validation", "Validation"],
    ]),
    choice("Outcome", "outcome", [
      ...outcomes,
      ...causes.map((cause) => [cause, `Failed: ${cause}`]),
    ]),
    input("Step", "step", { type: "number", min: 0 }),
    input("Reward from", "min", decimal),
    input("Reward to", "max", decimal),
    choice("Order", "order", [
      ["", "Newest"],
      ["oldest", "Oldest"],
      ["highest", "Highest reward"],
      ["lowest", "Lowest reward"],
    ]),
    h("button.primary", "Search"),
  );
  return form;
}

function results(first, query) {
  const [list, progress, footer] = [
    h("div.found"),
    h("div.row.muted", { role: "status" }),
    h("div.pager"),
  ];
  const scans = Boolean(query.q) || first.causes.includes(query.outcome);
  let { rollouts, searched, total } = first;
  let wanted = PAGE;
  let busy = false;

  function report() {
    const left = searched < total;
    const going = left && rollouts.length < wanted;
    const extent = left ? `${number(searched)} of ${number(total)}` : `all ${number(total)}`;
    const words = scans
      ? `${number(rollouts.length)} found, ${extent} searched${going ? " so far…" : ""}`
      : plural(total, "rollout");
    const more = () => {
      wanted = rollouts.length + PAGE;
      search();
    };
    const stop = () => {
      wanted = 0;
      report();
    };
    fill(
      progress,
      h("span", words),
      scans &&
        going && [
          h("progress", { value: searched, max: total }),
          h("button", { onclick: stop }, "Stop"),
        ],
    );
    fill(
      footer,
      left && !going && h("button", { onclick: more }, scans ? "Continue searching" : "Show more"),
    );
    if (!rollouts.length) fill(list, empty(left ? "Nothing so far." : "No rollout matches."));
  }

  async function search() {
    report();
    if (busy) return;
    busy = true;
    try {
      while (list.isConnected && searched < total && rollouts.length < wanted) {
        const more = await ask("rollouts", {
          ...filtersOf(query),
          among: first.among,
          offset: searched,
        });
        ({ searched, total } = more);
        rollouts = rollouts.concat(more.rollouts);
        if (more.rollouts.length) fill(list, table(COLUMNS, rollouts.map(row)));
        report();
      }
    } catch (error) {
      fill(progress, h("span.bad", error.message));
    }
    busy = false;
  }

  fill(list, table(COLUMNS, rollouts.map(row)));
  queueMicrotask(search);
  return [progress, list, footer];
}

export const rollouts = {
  tab: "Rollouts",
  load: (query) => ask("rollouts", filtersOf(query)),
  draw(data, query) {
    const filtered = FILTERS.some((name) => query[name]);
    const beside = [
      query.task && badge(`task ${query.task}`),
      filtered && h("a", { href: link(["rollouts"]) }, "Clear filters"),
    ];
    return [heading("Rollouts", { beside }), filters(query, data.causes), results(data, query)];
  },
};
