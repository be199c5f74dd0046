// The keyboard's shortcuts, and the two buttons in the header.

import { go, here, link } from "./address.js";
import { find } from "./dom.js";
import { inView } from "./place.js";

const main = find("main");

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
  const at = stops.indexOf(document.activeElement);
  const stop = at < 0 ? (stops.find(inView) ?? stops[0]) : stops[at + by];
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
  ...Object.fromEntries([1, 2, 3, 4, 5].map((n) => [n, click(`#tabs a:nth-child(${n})`)])),
};

addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox], [type=range]), select");
  if (event.key === "Escape" && (typing || event.target.matches(".plot"))) {
    event.preventDefault(); // The browser would empty a search field.
    main.focus({ preventScroll: true });
  }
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
