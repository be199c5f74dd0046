// The runs' statuses and the state of the connection, which stay current while a page holds still.

import { here, link } from "./address.js";
import { connection } from "./api.js";
import { badge, fill, find, h } from "./dom.js";

const TABS = {
  Overview: [],
  Steps: ["steps"],
  Rollouts: ["rollouts"],
  Validation: ["validation"],
  Gate: ["gate"],
};
const COLOURS = { completed: "good", stopped: "" };
const ENDINGS = { killed: "was killed", stopped: "was stopped" };

const known = new Map();

export function learn(runs) {
  for (const run of runs) known.set(run.name, run);
}

/** For a run that the server has stopped answering for, as when its folder is deleted. */
export function lose(name) {
  if (known.has(name)) learn([{ name, status: "unreadable", live: false }]);
}

/** A place for a run's status, which `showStatus` fills and keeps filled. */
export const statusBadge = ({ name }) => h("span", { "data-status-of": name });

export function drawHeader(current) {
  const run = known.get(here().run);
  const tab = ([name, parts]) =>
    h("a", { href: link(parts), "aria-current": name === current ? "page" : null }, name);
  const focused = [...find("#tabs").children].indexOf(document.activeElement);
  fill(find("#run"), run && [h("strong", run.name), statusBadge(run)]);
  fill(find("#tabs"), run && Object.entries(TABS).map(tab));
  find("#tabs").children[focused]?.focus({ preventScroll: true });
  showStatus();
}

export function showStatus() {
  for (const place of document.querySelectorAll("[data-status-of]")) {
    const { status, live } = known.get(place.dataset.statusOf);
    const kind = live ? "live" : (COLOURS[status] ?? "bad");
    update(place, live && connection.lost ? badge(`last seen ${status}`) : badge(status, kind));
  }
  const run = known.get(here().run);
  document.body.classList.toggle(
    "still",
    connection.lost || (run?.live === false && !run.measuring),
  );
  update(find("#closed"), connection.lost && notice(run ? [run] : [...known.values()]));
}

function notice(runs) {
  const ending = runs.length === 1 && (ENDINGS[runs[0].status] ?? runs[0].status);
  const words = runs.some(({ live }) => live)
    ? "The dashboard is disconnected, so this page may be out of date."
    : `${ending ? `The run ${ending}, and the` : "The"} dashboard has closed.`;
  const command = connection.reopen ?? "rftkit ui";
  return h("p", h("strong", words), " To open it again, run ", h("code", command));
}

/** Leaves the same words alone, since the reader may be selecting them. */
function update(place, content) {
  if (place.textContent !== (content?.textContent ?? "")) fill(place, content);
}

/** `reason` ends the sentence "Updates are paused while", and is null when they are not. */
export function showPause(reason) {
  update(find("#paused"), reason && h("span", `Updates are paused while ${reason}`));
}
