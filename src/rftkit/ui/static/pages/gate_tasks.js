// A gate's slices and tasks, and one task's two conversations.

import { changed, go, here, link } from "../address.js";
import { ask } from "../api.js";
import {
  badge,
  empty,
  fixed,
  h,
  heading,
  number,
  segments,
  select,
  signed,
  table,
} from "../dom.js";
import { term } from "../glossary.js";
import { failureBadge, pager, taskPanel } from "../parts.js";
import { sideBySide } from "../talk.js";
import { candidateName } from "../verdicts.js";

const CHANGES = { worse: "bad", better: "good", same: "", lost: "warn" };
const KINDS = {
  worse: "worse",
  better: "better",
  same: "same",
  lost: "lost",
  failed: "with a failure",
};

const sides = (data) => [candidateName(data), "Production"];
const sliceName = ({ column, value }) => `${column} = ${value}`;
const changeBadge = (change) => badge(change, CHANGES[change]);

export const sideColumns = (data) =>
  sides(data).map((name) => ["number", term("Each model", name)]);

export function sliceTable(data) {
  const row = (each, position) => {
    const { tuned, production, difference } = each;
    const href = link(["gate"], { name: data.name, slice: position });
    let change = tuned < production ? "worse" : "better";
    if (tuned === production) change = "same";
    return [
      h("a.stop.breaks", { href }, sliceName(each)),
      number(each.tasks),
      fixed(tuned),
      fixed(production),
      changeBadge(change),
      difference ? `${signed(difference.low, 3)} to ${signed(difference.high, 3)}` : "–",
    ];
  };
  const columns = [
    "Slice",
    "number|Tasks",
    ...sideColumns(data),
    "optional.number|Change",
    "optional.number|95% interval",
  ];
  return data.slices.length > 0 && [h("h2", "Slices"), table(columns, data.slices.map(row))];
}

function filters({ name, kinds, slices }, query) {
  const to = (values) => link(["gate"], { name, slice: query.slice, show: query.show, ...values });
  const count = Object.keys(CHANGES).reduce((all, kind) => all + (kinds[kind] ?? 0), 0);
  const options = Object.entries(KINDS)
    .filter(([kind]) => kinds[kind] || kind === query.show)
    .map(([kind, text]) => [
      `${number(kinds[kind] ?? 0)} ${text}`,
      to({ show: kind }),
      kind === query.show,
    ]);
  const slice = slices[query.slice];
  return h(
    "div.row",
    segments([[`${number(count)} in all`, to({ show: null }), !query.show], ...options]),
    slice && [
      h("strong.breaks", `where ${sliceName(slice)}`),
      h("a", { href: to({ slice: null }) }, "Show every slice"),
    ],
  );
}

export function taskList(data, query) {
  if (!data.kinds)
    return empty("The store beside this report cannot be read, so its tasks cannot be shown.");
  const listed = { name: data.name, show: query.show, slice: query.slice };
  const failed = ({ side, failure, blame }) =>
    h(
      "div.small.cause.breaks",
      `${sides(data)[side]} `,
      failureBadge(failure.cause, blame),
      h("div.clamp", failure.error),
    );
  const row = (task) => [
    [
      h(
        "a.stop.clamp.breaks",
        { href: link(["gate", task.number], listed) },
        task.prompt || `Task ${task.number}`,
      ),
      task.failures.slice(0, 2).map(failed),
      task.change === "lost" &&
        !task.failures.length &&
        h("div.small", "The judge left it unscored."),
    ],
    number(task.tuned),
    number(task.production),
    changeBadge(task.change),
  ];
  const columns = ["Task, worst first", ...sideColumns(data), "optional.number|Change"];
  // A new filter or page is far below the top, and would seem to have changed nothing.
  const isSought = query.show || query.slice || query.page;
  return [
    h(`div.heading.${isSought ? "sought" : ""}`, h("h2", "Tasks"), filters(data, query)),
    data.tasks.length ? table(columns, data.tasks.map(row)) : empty("No task matches."),
    pager(Number(query.page) || 0, data.pages),
  ];
}

function sampleChooser(title, side, key) {
  if (!(side?.samples.length > 1)) return null;
  const label = ({ value, blame }, n) => {
    if (blame) return [n, `${n + 1}: ${blame === "miss" ? "a miss" : "failed, and not scored"}`];
    return [n, `${n + 1}: ${number(value)}`];
  };
  return select(`${title}'s sample`, side.sample, side.samples.map(label), (n) =>
    go(changed({ [key]: n })),
  );
}

export const gateTask = {
  tab: "Gate",
  load: ({ name, show, slice, ours, theirs }, { names: [position] }) =>
    ask("gate_task", { name, number: position, show, slice, ours, theirs }),
  draw(data, query) {
    if (!here().query.name) history.replaceState(history.state, "", changed({ name: data.name }));
    const listed = { name: data.name, show: query.show, slice: query.slice };
    const beside = (to) => to !== null && link(["gate", to], listed);
    const titles = sides(data);
    const choosers = ["ours", "theirs"].map((key, n) =>
      sampleChooser(titles[n], data.sides[n], key),
    );
    const measure = data.judged ? "share of wins" : "mean reward";
    const result =
      data.change === "lost"
        ? "This task is not in the gate's figures, since one of the two has no score on it."
        : [
            `${titles[0]} ${number(data.tuned)}, production ${number(data.production)}, in `,
            term("Each model", measure),
            ".",
          ];
    return [
      heading(`Task ${data.number}`, {
        trail: [["Gate", link(["gate"], { ...listed, page: data.page || null })]],
        previous: beside(data.previous),
        next: beside(data.next),
        beside: changeBadge(data.change),
      }),
      h(
        "p.muted",
        result,
        choosers.some(Boolean) &&
          " Of the samples that count, it opens with the worst on the left and the best on the right.",
      ),
      taskPanel(data.task),
      choosers.some(Boolean) && h("div.filters", choosers),
      sideBySide(data.sides, { titles }),
    ];
  },
};
