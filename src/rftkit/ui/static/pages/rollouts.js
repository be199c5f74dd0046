// Filters and text search. A search goes on asking until it has a page of matches.

import { changed, go, link, reread } from "../address.js";
import { badge, empty, fill, find, h, heading, number, plural, select, table } from "../dom.js";
import {
  FILTERS,
  MARKS,
  PAGE,
  filtersOf,
  keepListing,
  lastListing,
  newListing,
} from "../listing.js";
import { rewardOf, shortId, stateOf } from "../parts.js";

const COLUMNS = [
  "Rollout",
  "number|Reward",
  "optional.half|Task",
  "half|Reply",
  "optional.number|Turns",
  "optional.number|Tokens",
];

function row(rollout, query) {
  const { slot, match, failure } = rollout;
  const href = link(["rollout", rollout.id], { from: "rollouts", ...filtersOf(query) });
  const found = match && [
    badge(match.where),
    " ",
    match.parts[0],
    h("mark", match.parts[1]),
    match.parts[2],
  ];
  return [
    [
      h("a.stop", { href }, h("code", shortId(rollout.id))),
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

function filters(query, { causes, has_teacher: hasTeacher }) {
  const form = h("form.filters");
  const apply = (values) => {
    const href = changed({ ...Object.fromEntries(new FormData(form)), ...values });
    return href === location.hash ? reread() : go(href);
  };
  const input = (label, name, attributes) =>
    h(
      `label.field.${name === "q" ? "q" : ""}`,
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
    ...(hasTeacher ? Object.entries(MARKS) : []),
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
      oninput: ({ target }) => query.q && !target.value && apply(),
    }),
    choice("Split", "split", [
      ["", "All"],
      ["train", "Train"],
      ["validation", "Validation"],
      ["teacher", "Teacher"],
    ]),
    choice("Outcome", "outcome", [
      ...outcomes,
      ...causes.map((cause) => [cause, `Failed: ${cause}`]),
    ]),
    input("Task id", "task", { type: "search" }),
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

function results(listing, query) {
  const { rollouts, scans } = listing;
  const want = (count) => () => {
    listing.wanted = count();
    search();
  };
  const [list, words, bar] = [h("div.found"), h("span"), h("progress")];
  const stop = h("button", { onclick: want(() => 0) }, "Stop");
  const more = h("button", { name: "more", onclick: want(() => rollouts.length + PAGE) });
  const isBehind = listing.run.rollouts > listing.among;
  const newer = isBehind && h("button.more", { onclick: reread }, "Include newer rollouts");
  const going = () => listing.hasMore && rollouts.length < listing.wanted;
  let drawn = 0;

  // Rows are only ever added and the buttons stay, so that a search does not take the focus away.
  function report() {
    const { searched, total, hasMore } = listing;
    const extent = hasMore ? `${number(searched)} of ${number(total)}` : `all ${number(total)}`;
    words.textContent = scans
      ? `${number(rollouts.length)} found, ${extent} searched${going() ? " so far…" : ""}`
      : plural(total, "rollout");
    Object.assign(bar, { max: total || 1, value: searched });
    bar.hidden = stop.hidden = !(scans && going());
    more.hidden = !hasMore;
    more.textContent = going() ? "Searching…" : scans ? "Continue searching" : "Show more";
    const cells = rollouts.slice(drawn).map((each) => row(each, query));
    const added = table(COLUMNS, cells);
    if (drawn) list.querySelector("tbody").append(...added.querySelectorAll("tbody tr"));
    else
      fill(list, cells.length ? added : empty(hasMore ? "Nothing so far." : "No rollout matches."));
    drawn = rollouts.length;
  }

  async function search() {
    try {
      for (report(); list.isConnected && going(); report()) await listing.grow();
    } catch (error) {
      fill(words, h("span.bad", error.message));
    }
  }

  report();
  queueMicrotask(search);
  return [
    h("div.row.muted", { role: "status" }, words, bar, stop, newer),
    list,
    h("div.pager", more),
  ];
}

/** A list takes in new rollouts by itself only while that would not move what is being read. */
const isBeingRead = ({ scans, rollouts }) =>
  scans || rollouts.length > PAGE || scrollY > 0 || find(".found:is(:hover, :focus-within) tr");

export const rollouts = {
  tab: "Rollouts",
  async load(query, { returning, refreshing }) {
    const last = lastListing(query);
    if (!last || !(returning || (refreshing && isBeingRead(last)))) return newListing(query);
    await last.update();
    return last;
  },
  draw(listing, query) {
    keepListing(query, listing);
    const filtered = FILTERS.some((name) => query[name]);
    const beside = filtered && h("a", { href: link(["rollouts"]) }, "Clear filters");
    return [heading("Rollouts", { beside }), filters(query, listing), results(listing, query)];
  },
};
