// One rollout, and one of its turns.

import { changed, link, linkBack, valuesOn } from "../address.js";
import { ask } from "../api.js";
import { duration, facts, h, heading, number, plural, segments, sum, table } from "../dom.js";
import { agentTerm } from "../glossary.js";
import { filtersOf, keepListing, lastListing, newListing } from "../listing.js";
import { advantageOf, outcomeBadge, rewardOf, shortId, stateOf, taskPanel } from "../parts.js";
import { chance, message, reply, shade, shadingKey, split, talk, words } from "../talk.js";

const LEAST_LIKELY = 6;
// A copied link may name a rollout that is far down its list, or no longer in it.
const FURTHEST_ROW = 1000;
const SURE = Math.log(0.99);

/** The step and group, or the validation and task, that a rollout belongs to. */
function home({ slot, step }) {
  if (!slot) return [];
  if (slot.split === "train") {
    return [
      [`Step ${step}`, linkBack(["step", step])],
      [`Group ${slot.group}`, linkBack(["group", slot.group])],
    ];
  }
  if (slot.split === "teacher") return [["Teacher", linkBack(["rollouts"], { split: "teacher" })]];
  const after = slot.step || null;
  return [
    [`Validation after step ${slot.step}`, linkBack(["validation"], { after })],
    [`Task ${slot.group}`, linkBack(["validation", slot.group], { after, sample: slot.index })],
  ];
}

const isListed = (query) => query?.from === "rollouts";

/** A rollout that was opened from the list leads back to it, with the list's filters. */
function trail(data, query) {
  if (isListed(query)) return [["Rollouts", link(["rollouts"], filtersOf(query))]];
  return data.slot ? home(data) : [["Rollouts", linkBack(["rollouts"])]];
}

/** The heading, whose arrows go along the list that the rollout was opened from, or its group. */
function top(data, query) {
  const listing = isListed(query) && lastListing(query);
  const ids = () => (listing ? listing.rollouts.map(({ id }) => id) : (data.siblings ?? []));
  const beside = (by) => {
    const id = ids().includes(data.id) && ids()[ids().indexOf(data.id) + by];
    return id && link(["rollout", id], query);
  };
  const drawn = () =>
    heading(`Rollout ${shortId(data.id)}`, {
      trail: trail(data, query),
      previous: beside(-1),
      next: beside(1),
      beside: [
        stateOf(data),
        "reward" in data && data.outcome !== "trained" && outcomeBadge(data.outcome),
        listing && home(data).map(([text, href]) => h("a", { href }, text)),
      ],
    });
  const first = drawn();
  async function findNext() {
    const isNear = () => ids().includes(data.id) || ids().length < FURTHEST_ROW;
    while (first.isConnected && listing.hasMore && !beside(1) && isNear()) await listing.grow();
    if (beside(1)) first.replaceWith(drawn());
  }
  // If that fails there is no arrow, and the footer says that the dashboard has gone.
  if (listing && !beside(1)) queueMicrotask(() => findNext().catch(() => {}));
  return first;
}

function origin(data) {
  if (data.failure) return data.blame === "miss" ? "scored as a miss" : "not scored";
  const own = data.rewards && data.rewards.map((each) => number(each)).join(" + ");
  if (data.score !== null) return `${own ? `agent ${own}, ` : ""}judge ${number(data.score)}`;
  return data.rewards?.length > 1 && data.rewards.length < 7 && own;
}

const author = (data) =>
  data.answered_by ? ["Answered by", data.answered_by] : ["Policy step", data.policy_step];

export const rollout = {
  tab: "Rollouts",
  async load(query, { names: [id] }) {
    if (isListed(query) && !lastListing(query)) keepListing(query, await newListing(query));
    return ask("rollout", { id });
  },
  settled: ({ settled, outcome }) => settled && outcome !== null,
  draw(data, query) {
    const hasTokens = !data.answered_by;
    const withTokens = hasTokens && (query.view ?? localStorage.getItem("view")) === "tokens";
    const keep = ({ target }) =>
      target.href && localStorage.setItem("view", target.text.toLowerCase());
    const splits = data.conversation.filter((turn) => turn.split).length;
    const unshaded = withTokens && data.conversation.some((turn) => !turn.sampled);
    const view = (text, name) => [
      text,
      changed({ view: name }),
      withTokens === (name === "tokens"),
    ];
    const unused = data.outcome && h("span.muted", "left out");
    return [
      top(data, query),
      facts(
        ["Reward", number(rewardOf(data)), origin(data)],
        data.outcome && [
          data.advantages ? "Advantage by turn" : "Advantage",
          advantageOf(data) ?? unused,
        ],
        [
          "Turns",
          data.turns,
          splits && `history splits ${splits === 1 ? "once" : `${splits} times`}`,
        ],
        ...Object.entries(data.metrics ?? {}).map(([name, value]) => [
          agentTerm(name),
          number(value),
        ]),
        ["Reply tokens", number(data.tokens), data.tokens === null && "not reported"],
        author(data),
        ["Time", duration(data.seconds)],
      ),
      h(
        "div.with-aside",
        h(
          "section.stack",
          hasTokens &&
            h(
              "div.row",
              { onclick: keep },
              segments([view("Text", "text"), view("Tokens", "tokens")]),
              withTokens && shadingKey(data.has_tokenizer),
            ),
          unshaded && h("p.muted", "This rollout is long. Open a later turn to see its tokens."),
          talk(data, { withTokens }),
        ),
        h(
          "aside.stack",
          data.slot && [
            h("h2", "Task"),
            taskPanel(data.task),
            h(
              "a",
              { href: link(["rollouts"], { task: data.slot.task_id }) },
              "Every rollout of this task",
            ),
          ],
          shortId(data.id) !== data.id && [h("h2", "Id"), h("code.breaks", data.id)],
        ),
      ),
    ];
  },
};

function leastLikely(sampled) {
  const row = ({ text, ids, logprob, position }) => [
    h(
      "span.tokens",
      h("span.token", { style: shade(logprob) }, sampled.texts ? JSON.stringify(text) : text),
    ),
    position,
    ids.join(", "),
    number(logprob),
    chance(logprob),
  ];
  const doubted = words(sampled).filter(({ logprob }) => logprob < SURE);
  const rarest = doubted.sort((a, b) => a.logprob - b.logprob).slice(0, LEAST_LIKELY);
  const columns = [
    "Token",
    "number.optional|Position",
    "number.optional|Id",
    "number|Logprob",
    "number|Chance",
  ];
  return rarest.length > 0 && [h("h2", "Least likely tokens"), table(columns, rarest.map(row))];
}

function prompt({ seen, turn, same_tokens }) {
  const earlier = `${plural(same_tokens, "token")} that turn ${turn.parent} had too, then the new ones`;
  return [
    h("h2", "The prompt, as the model saw it"),
    same_tokens > 0 && h("p.muted", `In grey, ${earlier}.`),
    h("pre.panel", h("span.muted", seen.same), seen.new),
    seen.dropped && [
      h("p.muted", `From where the two part, turn ${turn.parent} had this instead:`),
      h("pre.panel", seen.dropped),
    ],
  ];
}

/** The messages that a turn replies to: the last, and any tool results straight before it. */
function answered(messages) {
  const before = messages.slice(0, -1).findLastIndex(({ role }) => role !== "tool");
  return messages.slice(before + 1);
}

export const turn = {
  tab: "Rollouts",
  load: (_, { names: [id, turn] }) => ask("turn", { id, turn }),
  settled: ({ settled }) => settled,
  draw(data) {
    const { turn, request } = data;
    const { logprobs } = turn.sampled;
    const beside = (count) =>
      count >= 1 && count <= data.turns && link(["rollout", data.id, "turn", count]);
    const raw = (title, body) =>
      h("details", h("summary", title), h("pre.panel", JSON.stringify(body, null, 2)));
    return [
      heading(`Turn ${turn.number} of ${data.turns}`, {
        trail: [
          ...trail(data, valuesOn(["rollout", data.id])),
          [`Rollout ${shortId(data.id)}`, linkBack(["rollout", data.id])],
        ],
        previous: beside(turn.number - 1),
        next: beside(turn.number + 1),
      }),
      facts(
        ["Prompt tokens", number(data.prompt_tokens)],
        ["Reply tokens", number(turn.tokens), `finish reason: ${turn.finish_reason}`],
        logprobs.length && ["Mean logprob", number(sum(logprobs) / logprobs.length)],
        request.temperature !== undefined && [
          "Temperature",
          number(request.temperature),
          `top-p ${number(request.top_p)}`,
        ],
        author(data),
        ["Time", duration(turn.seconds)],
      ),
      logprobs.length > 0 && shadingKey(data.has_tokenizer),
      h(
        "div.talk",
        split(turn),
        answered(turn.messages).map(message),
        reply(data, turn, turn.number, true),
      ),
      logprobs.length > 0 && [leastLikely(turn.sampled), prompt(data)],
      raw("Request", request),
      raw("Response", data.response),
    ];
  },
};
