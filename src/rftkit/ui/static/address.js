// Everything that a page shows is named in its address, so any view can be shared.

function queryOf(values) {
  const pairs = Object.entries(values).flatMap(([key, value]) =>
    [value].flat().map((v) => [key, v]),
  );
  return String(new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")));
}

export function address(parts, values = {}) {
  const query = queryOf(values);
  return `#/${parts.map(encodeURIComponent).join("/")}${query && "?"}${query}`;
}

export function here() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const parts = path.split("/").filter(Boolean).map(decodeURIComponent);
  const search = new URLSearchParams(query.join("?"));
  const run = parts[0] === "run" ? parts[1] : null;
  return { parts, run, runs: search.getAll("run"), query: Object.fromEntries(search) };
}

/** The address of another page of this run. */
export const link = (parts, values) => address(["run", here().run, ...parts], values);

/** This page's address, with some values changed. */
export function changed(values) {
  const { parts, query, runs } = here();
  return address(parts, { ...query, run: runs, ...values });
}

export const go = (href) => location.assign(href);

class Refused extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function ask(page, values = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  let reply;
  try {
    reply = await fetch(`api/${page}?${queryOf({ run: here().run, ...values })}`, { headers });
  } catch {
    throw new Refused(
      "The dashboard has stopped, as it does when training ends. " +
        "To go on reading, run `rftkit ui` with the run's folder.",
      0,
    );
  }
  if (reply.ok) return reply.json();
  const body = await reply
    .json()
    .catch(() => ({ error: "The dashboard failed. See its terminal." }));
  throw new Refused(body.error, reply.status);
}
