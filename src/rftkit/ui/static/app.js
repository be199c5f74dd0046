// Chooses the page for an address, and keeps it fresh.

import { address, here, remember } from "./address.js";
import { ask, beforeClosing, connection } from "./api.js";
import { clearCharts } from "./charts.js";
import { fill, find, tickClocks } from "./dom.js";
import { explained } from "./glossary.js";
import "./keys.js";
import { gate } from "./pages/gate.js";
import { gateTask } from "./pages/gate_tasks.js";
import { fault, signIn } from "./pages/notices.js";
import { compare, overview } from "./pages/overview.js";
import { rollout, turn } from "./pages/rollout.js";
import { rollouts } from "./pages/rollouts.js";
import { runs } from "./pages/runs.js";
import { group, step, steps } from "./pages/steps.js";
import { task, validation } from "./pages/validation.js";
import { arrive, inUse, leave, pointTo, restore, where } from "./place.js";
import { drawHeader, learn, lose, showPause, showStatus } from "./status.js";

const REFRESH_MS = 4000;
const TICK_MS = 500;

const main = find("main");
/** The view on the screen, and a newer one that waits for the reader to let go of it. */
let shown = null;
let waiting = null;
let visits = 0;
let visiting = null;
let refreshing = Promise.resolve();

/**
 * A page has `load(query, {names, returning, refreshing})` and `draw(data, query)`. It may have
 * `runs(data)` if it shows several, and `settled(data)` if a live run can leave it as it is.
 */
function route({ parts, run }) {
  if (!run) return [parts[0] === "compare" ? compare : runs];
  const [, , kind = "", name, , number] = parts;
  const pages = name
    ? { step, group, rollout: number ? turn : rollout, validation: task, gate: gateTask }
    : { "": overview, steps, rollouts, validation, gate };
  return [Object.hasOwn(pages, kind) ? pages[kind] : { load: () => ask("none") }, name, number];
}

const statusOf = async (run) => (await ask("status", { run })).run;

/** The view at this address: its page, its data, and the runs that it is about. */
async function load(how) {
  const place = here();
  const [page, ...names] = route(place);
  const view = { path: address(place.parts), query: place.query };
  try {
    const data = await page.load(place.query, { names, ...how });
    return {
      ...view,
      page,
      data,
      text: JSON.stringify(data),
      runs: page.runs?.(data) ?? [data.run],
    };
  } catch (error) {
    const run = place.run && (await statusOf(place.run).catch(() => null));
    if (!run && !connection.lost) lose(place.run);
    const notice = error.status === 403 ? signIn : fault;
    return {
      ...view,
      page: notice,
      data: error,
      text: error.message,
      runs: run ? [run] : [],
      error,
    };
  }
}

function draw(view, place) {
  [shown, waiting] = [view, null];
  clearCharts();
  fill(main, view.page.draw(view.data, view.query));
  main.append(explained(main, view.page.tab) ?? "");
  drawHeader(view.page.tab);
  const names = [find("h1").textContent, view.data.run?.name, "rftkit"];
  document.title = [...new Set(names.filter(Boolean))].join(" · ");
  restore(place);
  dispatchEvent(new Event("drawn"));
}

function visit() {
  visiting = open(++visits);
}

async function open(mine) {
  const from = shown;
  if (from) leave(from);
  const { entry, back } = arrive(address(here().parts));
  const returning = Boolean(back) && entry !== from?.entry;
  remember();
  waiting = null;
  main.ariaBusy = "true";
  const view = await load({ returning });
  if (mine !== visits) return;
  main.ariaBusy = "false";
  learn(view.runs);
  draw({ ...view, entry }, returning ? back : carriedOver(from, view));
  if (!returning) find(".sought")?.scrollIntoView();
  if (returning && from && from.path !== view.path) pointTo(from.path);
}

/** A new filter leaves the reader in place. Another page, or page of a list, opens at its top. */
function carriedOver(from, to) {
  const { anchor, ...place } = where();
  if (from?.path !== to.path)
    return /^(prev|next) /.test(place.focus) ? { focus: place.focus } : {};
  const rest = ({ page, ...others }) => JSON.stringify(others);
  const turned = from.query.page !== to.query.page && rest(from.query) === rest(to.query);
  return turned ? {} : place;
}

const isBusy = ({ live, measuring }) => live || measuring;
const follows = ({ page, data, runs }) => runs.some(isBusy) && !page.settled?.(data);
// A run that has ended may be resumed, and may even end again before the next look.
const stamp = (runs) => JSON.stringify(runs.map((run) => run.live || run));

/** Whether a view may be out of date. The statuses are cheap to read, where a page may not be. */
async function isStale(view) {
  if (view.error || view.page === runs || follows(view)) return true;
  const now = await Promise.all(view.runs.map(({ name }) => statusOf(name)));
  learn(now);
  return stamp(now) !== stamp(view.runs);
}

async function catchUp() {
  while (main.ariaBusy === "true") await visiting;
  const mine = visits;
  if ((await isStale(waiting ?? shown).catch(() => true)) && mine === visits) {
    const view = await load({ refreshing: true });
    if (mine !== visits) return;
    learn(view.runs);
    if (view.error?.status !== 0)
      waiting = view.text === shown.text ? null : { ...view, entry: shown.entry };
  }
  tick();
  beforeClosing(readLast, showStatus);
}

/** One at a time, so that an older answer cannot replace a newer one. */
const refresh = () => (refreshing = refreshing.then(catchUp).catch(reportError));

/** The server is about to close, so this reads the page once more, and the ones beside it. */
async function readLast() {
  await refresh();
  const about = (waiting ?? shown).runs;
  await Promise.allSettled([ask("runs", { run: null }), about.length === 1 && readTabs(about[0])]);
}

/** Asks for each tab of a run, and for its failing tasks, as the links to them will. */
async function readTabs({ name: run }) {
  const pages = ["validation", "overview", "steps", "rollouts", "gate", "status"];
  const [{ evals }] = await Promise.all(pages.map((page) => ask(page, { run })));
  for (const after of [evals.at(-1)?.step, null])
    await ask("validation", { run, after, result: "failing" });
}

function tick() {
  const reason = inUse();
  if (waiting && !reason) draw(waiting, where());
  showPause(waiting || (follows(shown) && !connection.lost) ? reason : null);
  showStatus();
  tickClocks();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", visit);
addEventListener("reread", visit);
addEventListener("pagehide", () => shown && leave(shown));
beforeClosing(readLast, showStatus);
visit();
while (!shown) await visiting;
document.addEventListener("visibilitychange", () => document.hidden || refresh());
setInterval(tick, TICK_MS);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  // A hidden tab has to find a dashboard that is back, or it would not hear of its closing.
  // It may come back between two requests, which leaves a page that was never answered.
  if (!document.hidden || connection.lost || shown.error?.status === 0) await refresh();
}
