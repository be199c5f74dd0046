// Builds the page. Strings become text nodes and nothing else, so no text can turn into markup.

/** `h("a.card.wide", {href}, ...children)`. The attributes may be left out. */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style")
      for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (present(value)) element.setAttribute(key, value === true ? "" : value);
  }
  fill(element, rest);
  return element;
}

export const find = (selector) => document.querySelector(selector);

const present = (value) => value !== null && value !== undefined && value !== false;

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (present(child)) element.append(child);
}

export function number(value, digits = 3, least = 0) {
  if (!present(value)) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(1).replaceAll("-", "−");
  const format = size >= 1000 ? formatFor(0, 0) : formatFor(digits, least);
  // With its exact digits, 0.6375 is the 0.63749… that the terminal rounds down, and no tie.
  return format.format(Number(value || 0).toFixed(EXACT_DIGITS)).replace("-", "−");
}

const EXACT_DIGITS = 30;
const formats = new Map();

/** Making a format takes far longer than using it. A tie is rounded as the terminal rounds it. */
function formatFor(most, least) {
  const key = `${most} ${least}`;
  if (!formats.has(key)) {
    const digits = { maximumFractionDigits: most, minimumFractionDigits: least };
    formats.set(key, new Intl.NumberFormat("en", { ...digits, roundingMode: "halfEven" }));
  }
  return formats.get(key);
}

/** With all its decimals, to line up in a column. */
export const fixed = (value) => number(value, 3, 3);
export const signed = (value, digits = 2) =>
  (value > 0 ? "+" : "") + number(value, digits, value ? digits : 0);
export const percent = (share) => (present(share) ? `${number(100 * share, 1)}%` : "–");
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const tone = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

export function duration(seconds) {
  if (!present(seconds)) return "–";
  if (seconds < 60) return `${number(Math.max(seconds, 0.01), seconds < 1 ? 2 : 1)} s`;
  const [large, small, count] = seconds < 3600 ? ["min", "s", seconds] : ["h", "min", seconds / 60];
  return `${Math.floor(count / 60)} ${large} ${Math.floor(count % 60)} ${small}`;
}

const since = (start) => duration(Math.max(1, Math.floor(Date.now() / 1000 - start)));

/** The time since `start`, in seconds of the epoch, which `tickClocks` keeps running. */
export const clock = (start) => h("span", { "data-since": start }, since(start));

export function tickClocks() {
  for (const each of document.querySelectorAll("body:not(.still) [data-since]")) {
    const text = since(each.dataset.since);
    if (each.textContent !== text) each.textContent = text;
  }
}

export const badge = (text, kind = "") => h(`span.badge.${kind}`, text);
export const empty = (...text) => h("p.empty", text);

/** Each column is a title, with a class in front if it needs one: `"number|Reward"`, or a pair. */
export function table(columns, rows) {
  const pair = (column) => (column.includes("|") ? column.split(/\|(.*)/s) : ["", column]);
  const parts = columns.map((column) => (Array.isArray(column) ? column : pair(column)));
  const head = h(
    "tr",
    parts.map(([kind, title]) => h(`th.${kind}`, { scope: "col" }, title)),
  );
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell, n) => h(`td.${parts[n][0]}`, cell)),
    ),
  );
  return h("div.panel.scrolls", h("table", h("thead", head), h("tbody", { onclick: open }, body)));
}

function open({ target }) {
  if (target.closest("a, input, label") || String(getSelection())) return;
  target.closest("tr").querySelector("a.stop")?.click();
}

/** Each of `entries` is a name, a value and perhaps a remark. */
export function facts(...entries) {
  const fact = ([name, value, remark]) =>
    h("div", h("dt", name), h("dd", value), remark ? h("dd.remark", remark) : null);
  return h("dl.facts.panel", entries.filter(Boolean).map(fact));
}

/** `trail` has the text and address of each page above this one. */
export function heading(title, { trail = [], previous, next, beside } = {}) {
  const arrow = (rel, href, text) =>
    h("a.button", { href: href || null, rel, "aria-disabled": String(!href) }, text);
  const crumbs = trail.map(([text, href]) => h("a", { href }, text));
  return h(
    "div.heading",
    h("div", trail.length ? h("nav.trail", crumbs) : null, h("div.row", h("h1", title), beside)),
    previous || next
      ? h("div.row", arrow("prev", previous, "‹ Previous"), arrow("next", next, "Next ›"))
      : null,
  );
}

export function select(label, value, options, choose) {
  const chosen = (key) => String(key) === String(value ?? "");
  const items = options.map(([key, text]) =>
    h("option", { value: key, selected: chosen(key) }, text),
  );
  const onchange = (event) => choose(event.target.value);
  return h("label.field", h("span", label), h("select", { onchange, "aria-label": label }, items));
}

/** Links of which one is current. Each of `options` is a text, an address and whether it is. */
export function segments(options) {
  const segment = ([text, href, current]) =>
    h("a", { href, "aria-current": String(current) }, text);
  return h("nav.segments", options.map(segment));
}
