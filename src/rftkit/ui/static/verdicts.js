// What the Overview and the Gate tab both say of a gate.

import { h, number } from "./dom.js";

export const CHOICES = { switch: "good", route: "good", wait: "warn" };

export function candidateName({ candidate, is_cascade: isCascade }) {
  return isCascade ? "Cascade" : candidate[0].toUpperCase() + candidate.slice(1);
}

/** As the terminal writes them. */
export function dollars(amount) {
  if (amount === null) return "unknown";
  const digits = amount > 0 && amount < 0.1 ? 4 : 2;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `$${amount.toLocaleString("en", options)}`;
}

export function measuringNow(work) {
  if (!work) return null;
  const progress =
    work.name && `: ${work.name}, ${number(work.done)} of ${number(work.rollouts)} rollouts`;
  return h("p.live", "A gate or an evaluation is running", progress);
}
