// The rollouts that match some filters. The list's page and a rollout's arrows share them.

import { here } from "./address.js";
import { ask } from "./api.js";

export const PAGE = 50;
export const FILTERS = ["q", "split", "step", "task", "outcome", "min", "max", "order"];
export const MARKS = { passed: "Teacher passed", not_passed: "Teacher did not pass" };
const KEPT = 8;

const kept = new Map();

export const filtersOf = (query) => Object.fromEntries(FILTERS.map((name) => [name, query[name]]));

/** It keeps to the first `among` rollouts of the run, so that it holds still as the run grows. */
class Listing {
  #filters;
  #asking = null;
  /** How many rows the reader has asked for. */
  wanted = PAGE;

  constructor(filters, { run, rollouts, searched, total, among, causes, has_teacher }) {
    Object.assign(this, { run, rollouts, searched, total, among, causes, has_teacher });
    this.#filters = filters;
    /** Whether each rollout has to be read to tell if it matches. */
    this.scans =
      Boolean(filters.q?.trim()) || [...causes, ...Object.keys(MARKS)].includes(filters.outcome);
  }

  get hasMore() {
    return this.searched < this.total;
  }

  /** Asks for the next rows, or waits for them if they have been asked for. */
  grow() {
    this.#asking ??= this.#next().finally(() => (this.#asking = null));
    return this.#asking;
  }

  async #next() {
    const values = { ...this.#filters, among: this.among, offset: this.searched };
    const { rollouts, searched, total } = await ask("rollouts", values);
    const listed = new Set(this.rollouts.map(({ id }) => id));
    this.rollouts.push(...rollouts.filter(({ id }) => !listed.has(id)));
    Object.assign(this, { searched, total });
  }

  /** Reads the run's status again, with the rows that may have changed. */
  async update() {
    const open = this.rollouts.filter(({ settled }) => !settled);
    do {
      const rows = new Map(open.splice(0, PAGE).map((row) => [row.id, row]));
      const ids = JSON.stringify([...rows.keys()]);
      const now = await ask("cards", { run: this.#filters.run, ids });
      for (const card of now.rollouts) Object.assign(rows.get(card.id), card);
      this.run = now.run;
    } while (open.length);
  }
}

const keyOf = (query) => JSON.stringify([here().run, FILTERS.map((name) => query[name] || "")]);

/** The listing that the reader last saw under these filters, if there is one. */
export const lastListing = (query) => kept.get(keyOf(query));

export async function newListing(query) {
  const filters = { run: here().run, ...filtersOf(query) };
  return new Listing(filters, await ask("rollouts", filters));
}

export function keepListing(query, listing) {
  kept.delete(keyOf(query));
  kept.set(keyOf(query), listing);
  if (kept.size > KEPT) kept.delete(kept.keys().next().value);
}
