// One rollout, and one of its turns.

import { ask, changed, link } from "../address.js";
import { duration, facts, h, heading, number, plural, segments, sum, table } from "../dom.js";
import { advantageOf, outcomeBadge, rewardOf, shortId, stateOf, taskPanel } from "../parts.js";
import { chance, message, reply, shade, shadingKey, split, talk, words } from "../talk.js";

const LEAST_LIKELY = 6;
const SURE = Math.log(0.99);

function trail({ slot, step }) {
  if (!slot) return [["Rollouts", link(["rollouts"])]];
  if (slot.split === "train") {
    return [
      [`Step ${step}`, link(["step", step])],
      [`Group ${slot.group}`, link(["group", slot.group])],
    ];
  }
  const after = slot.step || null;
  return [
    [`Validation after step ${slot.step}`, link(["validation"], { after })],
    [`Task ${slot.group}`, link(["validation", slot.group], { after })],
  ];
}

function origin(data) {
  if (data.failure) return "reward" in data ? "given for its failure" : "a failure is not a zero";
  const own = data.rewards && data.rewards.map((each) => number(each)).join(" + ");
  if (data.score !== null) return `${own ? `agent ${own}, ` : ""}judge ${number(data.score)}`;
  return data.rewards?.length > 1 && data.rewards.length < 7 && own;
}

export const rollout = {
  tab: "Rollouts",
  load: (_, id) => ask("rollout", { id }),
  live: (data) => data.run.live && (data.status === "pending" || data.outcome === null),
  draw(data, query) {
    const withTokens = query.view ? query.view === "tokens" : data.has_tokenizer;
    const beside = (by) => {
      const sibling = data.siblings?.[data.siblings.indexOf(data.id) + by];
      return sibling && link(["rollout", sibling], { view: query.view });
    };
    const splits = data.conversation.filter((turn) => turn.split).length;
    const unshaded = withTokens && data.conversation.some((turn) => !turn.sampled);
    const view = (text, name) => [
      text,
      changed({ view: name }),
      withTokens === (name === "tokens"),
    ];
    const unused = data.outcome && h("span.muted", "left out");
    return [
      heading(`Rollout ${shortId(data.id)}`, {
        trail: trail(data),
        previous: beside(-1),
        next: beside(1),
        beside: [
          stateOf(data),
          "reward" in data && data.outcome !== "trained" && outcomeBadge(data.outcome),
        ],
      }),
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
        ["Sampled tokens", number(data.tokens)],
        ["Policy step", data.policy_step],
        ["Time", duration(data.seconds)],
      ),
      h(
        "div.with-aside",
        h(
          "section.stack",
          h(
            "div.row",
            segments([view("Text", "text"), view("Tokens", "tokens")]),
            withTokens && shadingKey(data.has_tokenizer),
          ),
          unshaded && h("p.muted", "This rollout is long. Open a later turn to see its tokens."),
          talk(data, { withTokens }),
        ),
        h(
          "aside.stack",
          data.slot && [h("h2", "Task"), taskPanel(data.task)],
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

export const turn = {
  tab: "Rollouts",
  load: (_, id, turn) => ask("turn", { id, turn }),
  draw(data) {
    const { turn, request } = data;
    const { logprobs } = turn.sampled;
    const beside = (count) =>
      count >= 1 && count <= data.turns && link(["rollout", data.id, "turn", count]);
    const raw = (title, body) =>
      h("details", h("summary", title), h("pre.panel", JSON.stringify(body, null, 2)));
    return [
      heading(`Turn ${turn.number} of ${data.turns}`, {
        trail: [...trail(data), [`Rollout ${shortId(data.id)}`, link(["rollout", data.id])]],
        previous: beside(turn.number - 1),
        next: beside(turn.number + 1),
      }),
      facts(
        ["Prompt tokens", number(data.prompt_tokens)],
        ["Sampled tokens", number(turn.tokens), `finish reason: ${turn.finish_reason}`],
        logprobs.length && ["Mean logprob", number(sum(logprobs) / logprobs.length)],
        ["Temperature", number(request.temperature), `top-p ${number(request.top_p)}`],
        ["Policy step", data.policy_step],
        ["Time", duration(turn.seconds)],
      ),
      shadingKey(data.has_tokenizer),
      h(
        "div.talk",
        split(turn),
        turn.messages.slice(-1).map(message),
        reply(data, turn, turn.number, true),
      ),
      logprobs.length > 0 && [leastLikely(turn.sampled), prompt(data)],
      raw("Request", request),
      raw("Response", data.response),
    ];
  },
};
