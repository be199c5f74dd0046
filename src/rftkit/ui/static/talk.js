// A rollout as a conversation, alone or beside others.

import { link } from "./address.js";
import { badge, h, number, percent, plural } from "./dom.js";
import { term } from "./glossary.js";
import { advantageOf, rewardOf, shortId, stateOf, tokenCount } from "./parts.js";

const LONG_TEXT = 1500;
const DARKEST_LOGPROB = -5;
const WINS = { 1: "won", 0.5: "tied", 0: "lost" };
const SPLITS = {
  new: () => "This call shares no message with an earlier one, as with a sub-agent.",
  rewritten: ({ kept, parent }) =>
    `The agent kept ${plural(kept, "message")} of turn ${parent} and changed the rest.`,
  retokenised: ({ parent }) =>
    `The messages go on from turn ${parent}, but their tokens are not those that were sampled.`,
};

// The long texts that the reader has opened, which stay open when a live page is drawn again.
const opened = new Set();

function text(words) {
  if (words.length <= LONG_TEXT || opened.has(words)) return words ? h("div.text", words) : null;
  const box = h("div.text", `${words.slice(0, LONG_TEXT)}… `);
  const onclick = () => {
    opened.add(words);
    box.replaceChildren(words);
  };
  box.append(h("button.more", { onclick }, `Show all ${plural(words.length, "character")}`));
  return box;
}

const calls = (message) => message.calls.map((call) => h("div.call.text", call));
const said = (message) => [
  message.reasoning && h("div.reasoning", h("div.role", "thinking"), text(message.reasoning)),
  message.reasoning && message.text && h("div.role", "answer"),
  text(message.text),
];

export function message(each) {
  const kind = { tool: "tool", user: "user" }[each.role] ?? "";
  const name =
    { tool: "tool result", assistant: "assistant, from the agent" }[each.role] ?? each.role;
  return h(`div.message.${kind}`, h("div.role", name), said(each), calls(each));
}

export function shade(logprob) {
  return { "--doubt": Math.min(1, logprob / DARKEST_LOGPROB) ** 0.5 || 0 };
}

/** Tokens that spell one character between them are shown as one. */
export function words({ ids, logprobs, texts }) {
  const all = [];
  let word = { ids: [], logprob: 0 };
  ids.forEach((id, n) => {
    word.ids.push(id);
    word.logprob += logprobs[n];
    if (texts?.[n] === "" && n < ids.length - 1) return;
    all.push({ ...word, text: texts ? texts[n] : String(id), position: n + 1 });
    word = { ids: [], logprob: 0 };
  });
  return all;
}

export const chance = (logprob) => (logprob < -7 ? "<0.1%" : percent(Math.exp(logprob)));

function shaded(sampled) {
  const token = ({ ids, logprob, text }) => {
    const title = `${chance(logprob)} · logprob ${number(logprob)} · id ${ids.join(", ")}`;
    return h("span.token", { title, style: shade(logprob) }, text.replaceAll("\n", "↵\n"));
  };
  return h(`div.text.tokens.${sampled.texts ? "" : "ids"}`, words(sampled).map(token));
}

export function shadingKey(hasTokenizer) {
  const sample = (share) => h("span.token", { style: shade(Math.log(share)) }, percent(share));
  const missing = "The model's tokenizer.json is not on this machine, so tokens show as ids.";
  const scale = h("span.tokens", [1, 0.75, 0.5, 0.1, 0.01].map(sample));
  return h("span.row.muted", "Chance of each token", scale, !hasTokenizer && h("span", missing));
}

/** Who answered a call that a cascade offered to the small model. */
function routed(route) {
  if (!route) return null;
  const sure = route.confidence === null ? "" : `, confidence ${number(route.confidence, 4)}`;
  return route.handed_over
    ? badge(term("Handed over", `production: ${route.handed_over}${sure}`), "warn")
    : badge(term("Confidence", `small model${sure}`));
}

export function reply(rollout, turn, count, withTokens) {
  const sampled = withTokens && turn.sampled?.ids.length ? turn.sampled : null;
  const advantage = rollout.advantages?.[count - 1];
  const reward = rollout.turns > 1 && rollout.rewards?.length === rollout.turns;
  const about = [tokenCount(turn.tokens)];
  if (reward) about.push(`reward ${number(rollout.rewards[count - 1])}`);
  const blank =
    !turn.reply.text &&
    !turn.reply.calls.length &&
    h("div.muted", turn.reply.reasoning ? "No answer after it" : "An empty reply");
  return h(
    "div.message.assistant",
    h(
      "div.role.row",
      linkTo(rollout, ["turn", count], `Turn ${count}`),
      h("span.plain", about.join(" · ")),
      advantageOf({ advantage }),
      routed(turn.route),
      turn.finish_reason === "length" && badge("out of tokens", "warn"),
      turn.malformed && badge("malformed call", "bad"),
    ),
    // Among the tokens, nothing but the model's own markers would tell a thought from the answer.
    (!sampled?.texts || turn.reply.reasoning) && [said(turn.reply), blank],
    sampled?.texts && turn.reply.reasoning && h("div.role", "as sampled"),
    sampled && shaded(sampled),
    calls(turn.reply),
  );
}

/** A gate's rollouts are not the run's, and have no pages of their own. */
function linkTo({ id, pageless }, parts, label) {
  return pageless
    ? h("span", label)
    : h("a.stop", { href: link(["rollout", id, ...parts]) }, label);
}

export function split(turn) {
  if (!turn.split) return null;
  const words = `${SPLITS[turn.split](turn)} A new sequence begins.`;
  return h("p.split", h("strong", "History splits here. "), words);
}

function offered(tools) {
  const names = tools.map((tool) => tool.function?.name ?? tool.type).join(", ");
  const summary = h("summary", `${plural(tools.length, "tool")} offered: ${names}`);
  return tools.length
    ? h("details.small", summary, h("pre", JSON.stringify(tools, null, 2)))
    : null;
}

/** A long opening would push the replies off the screen, so all but its last message is folded. */
function opening({ tools }, messages) {
  const folded = messages.length > 2 ? messages.slice(0, -1) : [];
  const summary = h("summary", `${plural(folded.length, "earlier message")} in the prompt`);
  return [
    offered(tools),
    folded.length > 0 && h("details.small", summary, h("div.talk", folded.map(message))),
    messages.slice(folded.length).map(message),
  ];
}

/** `skip` leaves out the opening that is shown elsewhere. */
export function talk(rollout, { withTokens = false, skip = 0 } = {}) {
  const turns = rollout.conversation.map((turn, n) => [
    split(turn),
    !turn.split && turn.parent && turn.parent !== n && h("p.split", `Back to turn ${turn.parent}.`),
    n > 0 || skip
      ? [n > 0 && offered(turn.tools), turn.messages.slice(n ? 0 : skip).map(message)]
      : opening(turn, turn.messages),
    reply(rollout, turn, n + 1, withTokens),
  ]);
  const { failure, score, win, explanation } = rollout;
  const verdict = win === null ? number(score) : WINS[win];
  return h(
    "div.talk",
    turns.length ? turns : h("p.muted", "No model call was recorded."),
    failure &&
      h("div.message.error", h("div.role", `Failed: ${failure.cause}`), text(failure.error)),
    (score ?? win) !== null &&
      h("div.message.judge", h("div.role", `Judge: ${verdict}`), text(explanation ?? "")),
  );
}

/** `outcome` is that of the rollout's group, once a step has used it. */
export function score(rollout, outcome) {
  const reward = rewardOf(rollout);
  return [
    reward !== null && h("b.reward", number(reward)),
    advantageOf(rollout),
    stateOf(rollout),
    isLeftOut(rollout, outcome) && badge("left out"),
  ];
}

export const isLeftOut = (rollout, outcome) => Boolean(outcome) && !("reward" in rollout);

/** Columns of rollouts, under the messages that all of them open with. `titles` replace their ids. */
export function sideBySide(rollouts, { titles = [], outcome } = {}) {
  const openings = rollouts.flatMap((each) => each?.conversation.slice(0, 1) ?? []);
  const [first] = openings;
  const alike = (pick) =>
    openings.every((each) => JSON.stringify(pick(each)) === JSON.stringify(pick(first)));
  let skip = 0;
  while (first?.messages[skip] && alike((each) => [each.tools, each.messages[skip]])) skip++;
  const column = (each, n) => {
    if (!each)
      return h("article.panel", h("strong", titles[n]), h("p.muted", "No rollout was recorded."));
    const name = linkTo(each, [], titles[n] ? h("strong", titles[n]) : h("code", shortId(each.id)));
    const top = h("div.top", name, h("div.row", score(each, outcome)));
    return h("article.panel", top, talk(each, { skip }));
  };
  return [
    skip > 0 &&
      h(
        "section.talk",
        { "aria-label": "Shared prompt" },
        opening(first, first.messages.slice(0, skip)),
      ),
    h("div.columns", rollouts.map(column)),
  ];
}
