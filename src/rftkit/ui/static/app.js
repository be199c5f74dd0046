// Chooses the page for an address, keeps it fresh, and listens to the keyboard.

import { ask, go, here, link } from "./address.js";
import { clearCharts } from "./charts.js";
import { fill, h, statusBadge } from "./dom.js";
import { compare, overview } from "./pages/overview.js";
import { rollout, turn } from "./pages/rollout.js";
import { rollouts } from "./pages/rollouts.js";
import { runs } from "./pages/runs.js";
import { group, step, steps } from "./pages/steps.js";
import { task, validation } from "./pages/validation.js";

const REFRESH_MS = 4000;
const TABS = { Overview: [], Steps: ["steps"], Rollouts: ["rollouts"], Validation: ["validation"] };
const FOCUSABLE = "a[href], button, input, select, summary, [tabindex]";

const find = (selector) => document.querySelector(selector);
const main = find("main");
let shown = {};
let visits = 0;

/** A page has `load(query, ...names)`, `draw(data, query)`, and `live(data)` if it can change. */
function route({ parts, run }) {
  if (!run) return [parts[0] === "compare" ? compare : runs];
  const [, , kind = "", name, , number] = parts;
  const pages = name
    ? { step, group, rollout: number ? turn : rollout, validation: task }
    : { "": overview, steps, rollouts, validation };
  return [Object.hasOwn(pages, kind) ? pages[kind] : { load: () => ask("none") }, name, number];
}

async function visit({ refreshing = false } = {}) {
  const mine = ++visits;
  main.ariaBusy = String(!refreshing);
  try {
    const place = here();
    const [page, ...names] = route(place);
    const data = await page.load(place.query, ...names);
    if (mine !== visits) return;
    find("#offline").hidden = true;
    const text = JSON.stringify(data);
    if (refreshing && (text === shown.text || inUse())) return;
    draw({ page, data, text, path: place.parts.join("/") });
  } catch (error) {
    if (mine !== visits) return;
    find("#offline").hidden = error.status !== 0;
    find("#offline").title = error.message;
    if (!refreshing) draw({ page: { draw: error.status === 403 ? signIn : fault }, data: error });
  } finally {
    if (mine === visits) main.ariaBusy = "false";
  }
}

function draw(next) {
  const stays = next.path !== undefined && next.path === shown.path;
  const all = (selector) => [...main.querySelectorAll(selector)];
  const focused = all(FOCUSABLE).indexOf(document.activeElement);
  const opened = all("details").map((details) => details.open);
  const top = scrollY;
  shown = next;
  clearCharts();
  fill(main, next.page.draw(next.data, next.path === undefined ? {} : here().query));
  drawHeader(next.data.run, next.page.tab);
  const names = [find("h1").textContent, next.data.run?.name, "rftkit"];
  document.title = [...new Set(names.filter(Boolean))].join(" · ");
  if (stays) all("details").forEach((details, n) => (details.open = opened[n] ?? details.open));
  const wanted = stays ? all(FOCUSABLE)[focused] : (find("main [type=password]") ?? main);
  wanted?.focus({ preventScroll: true });
  scrollTo(0, stays ? top : (history.state?.top ?? 0));
  dispatchEvent(new Event("drawn"));
}

function drawHeader(run, current) {
  const tab = ([name, parts]) =>
    h("a", { href: link(parts), "aria-current": name === current ? "page" : null }, name);
  const focused = [...find("#tabs").children].indexOf(document.activeElement);
  fill(find("#run"), run && [h("strong", run.name), statusBadge(run)]);
  fill(find("#tabs"), run && Object.entries(TABS).map(tab));
  find("#tabs").children[focused]?.focus();
}

function fault(error) {
  return h(
    "section.panel.notice",
    h("h1", error.status === 404 ? "Not found" : "This page cannot be shown"),
    h("p", error.message),
    h("a.button", { href: "#/" }, "All runs"),
  );
}

function signIn() {
  const input = h("input", {
    type: "password",
    autocomplete: "off",
    required: true,
    pattern: "[ -~]+",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    visit();
  };
  return h(
    "form.panel.notice",
    { onsubmit },
    h("h1", "Admin token"),
    h(
      "p",
      "Enter the value of ",
      h("code", "RFT_ADMIN_TOKEN"),
      " that the dashboard was started with. It is kept until you close this tab.",
    ),
    h("label.field", h("span", "Token"), input),
    sessionStorage.getItem("token") && h("p.bad", { role: "alert" }, "That token was refused."),
    h("button.primary", "Open the dashboard"),
  );
}

/** Redrawing would take away what the reader is pointing at, selecting or choosing. */
function inUse() {
  const held = "main :is(.u-over:hover, .plot:focus-visible, select:focus, input:active)";
  return Boolean(find(held) || String(getSelection()));
}

function switchTheme() {
  const root = document.documentElement;
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  const now = root.style.colorScheme || (dark ? "dark" : "light");
  root.style.colorScheme = now === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.style.colorScheme);
  dispatchEvent(new Event("theme"));
}

function move(by) {
  const stops = [...main.querySelectorAll(".stop")].filter((stop) => stop.checkVisibility());
  const stop = stops[Math.max(0, stops.indexOf(document.activeElement) + by)];
  stop?.focus({ preventScroll: true });
  stop?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function startSearch() {
  if (find("[type=search]")) return find("[type=search]").focus();
  if (!here().run) return;
  addEventListener("drawn", () => find("[type=search]")?.focus(), { once: true });
  go(link(["rollouts"]));
}

const click = (selector) => () => find(selector)?.click();
const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  "[": click("a[rel=prev]"),
  "]": click("a[rel=next]"),
  u: () => (find(".trail a:last-child") ?? find(".brand")).click(),
  t: switchTheme,
  "?": click("#help"),
  "/": startSearch,
  ...Object.fromEntries([1, 2, 3, 4].map((n) => [n, click(`#tabs a:nth-child(${n})`)])),
};

addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox], [type=range]), select");
  if (typing && event.key === "Escape") main.focus({ preventScroll: true });
  const modified =
    (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (typing || modified || find("dialog").open || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});
find("#theme").onclick = switchTheme;
find("#help").onclick = () => find("dialog").showModal();
find("dialog").onclick = () => find("dialog").close();
document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";

history.scrollRestoration = "manual";
addEventListener("scrollend", () => history.replaceState({ top: scrollY }, ""));
addEventListener("hashchange", () => visit());
await visit();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  const due = shown.page?.live?.(shown.data) && main.ariaBusy === "false";
  if (due && !document.hidden && !inUse()) await visit({ refreshing: true });
}
