// What each figure means. A page lists those that it shows, and each has its meaning as a title.

import { h } from "./dom.js";

const AGENTS = "The handler's metrics";
const OTHERS = "Other metrics";

const COMMON = {
  "Validation reward":
    "The mean reward on held-out tasks that are never trained on. A miss gets the lowest reward, and a task that was lost to another failure is left out. With only a judge, it is the share of wins against the base model.",
  "Wins against the base model":
    "The share of validation tasks on which the judge preferred these weights to the base model. A tie counts as half.",
  "Validation, first → latest":
    "The mean reward on held-out tasks, or the share of wins against the base model, at the run's first and latest validation.",
  Success:
    "The share of rollouts that earned eval.success_threshold, which is 1 unless you set it.",
  "Validation success":
    "The share of validation rollouts that earned eval.success_threshold, which is 1 unless you set it.",
  "Training reward":
    "The mean reward of a step's rollouts, which varies with its tasks. If groups are adaptive, only the first two rollouts of each count, since more are run only on hard tasks.",
  "Latest reward": "The training reward of the run's latest step.",
  Gain: "A stage's validation minus that of the stage before, task by task. It is beyond noise if its 95% interval leaves out zero and at least six tasks changed. For GRPO it is that of the best checkpoint, and the interval allows for that choice.",
  Teacher:
    "The model that the warm start and the lessons imitate. A task passes if its rollout earns warm_start.min_reward, or else succeeds. A task that was lost to an outage says nothing of the teacher.",
  Steps:
    "Passes of the training loop, those of the warm start included. A step whose groups are all flat makes no update.",
  Rollouts: "Attempts at a task: those of training, validation and the teacher, with retries.",
  Time: "How long the trainer has run, without the pauses before it was resumed.",
  Alarms: "Warnings that training printed. A step's page has their words.",
  Started: "When the run was first started, in your time zone.",
  "Judge tokens": "The tokens that the judge has read and written, and their price if it is known.",
  "Warm start loss":
    "How unlikely the model finds the transcripts' replies, for each token. The held-out loss is on transcripts that it is not being trained on.",
  "Held-out loss": "The warm start's loss on transcripts that it is not being trained on.",
  Epochs: "How many times the warm start has been through its transcripts.",
  Movement:
    "How much an update changed the probabilities of its batch's tokens: a KL divergence, in nats for each rollout. Unless train.learning_rate is set, the run steers it to a target, and shrinks an update that moves twice as far.",
  Lessons:
    "Good conversations, from the warm start's transcripts or the teacher, that a step imitated because no rollout of a group succeeded.",
  Loss: "What the update minimised. GRPO's is relative to each group, so it need not fall. The warm start's is how unlikely the model finds the transcripts' replies.",
  Entropy: "How undecided the model was between tokens, in nats. Near 0 it no longer explores.",
  "Importance ratio":
    "A token's probability in the learner over that in the sampler. Far from 1, the two are not the same model.",
  "Flat groups":
    "The share of groups whose rollouts all got the same reward, and so taught nothing.",
  Groups:
    "A group is the rollouts of one task. It is trained if their rewards differ, flat if they are equal, and failed if fewer than two were scored.",
  Misses:
    "Rollouts that failed through the model's own output. They get their group's lowest reward, and at most 0.",
  "Environment failures":
    "Attempts that failed through no fault of the model, as in an outage. They are retried, and never scored.",
  "Other failures":
    "Attempts that failed through a mistake in the agent, its reward or its task. They are not scored.",
  "Time per phase":
    "The seconds that each step spent on rollouts, on its update, and on the validation after it.",
  "Trained tokens": "The tokens of the model's replies that the update learned from.",
  [AGENTS]:
    "Figures that your handler returns under metrics. A mean covers only the rollouts that gave the figure, which leaves out those that failed.",
  [OTHERS]: "Further figures that the backend reports for each update, under its own names.",
};

const BY_TAB = {
  Steps: {
    Reward: COMMON["Training reward"],
    Tokens: COMMON["Trained tokens"],
    Time: "The step's rollouts and its update, without any validation.",
    Advantage:
      "A rollout's reward minus its group's mean, over their standard deviation. The update makes a rollout likelier if this is above 0.",
  },
  Rollouts: {
    Reward:
      "What training used, if it has: the agent's reward with the judge's share, or a miss's. Otherwise the agent's own total, or else the judge's score.",
    Advantage:
      "The reward minus its group's mean, over their standard deviation. The update makes the rollout likelier if this is above 0.",
    "Advantage by turn":
      "Each turn's reward to go, set against the same turn of the group's other rollouts.",
    Turns: "The model calls that the agent received a reply to.",
    Tokens: "The tokens of the model's replies. A teacher's are as its provider reported them.",
    "Reply tokens":
      "The tokens that the model wrote. A teacher's are as its provider reported them.",
    "Prompt tokens": "The tokens that the model read for this call.",
    "Policy step": "How many updates the weights that answered had had.",
    "Answered by": "The model that answered in place of the one being trained.",
    Time: "From start to end, with any wait for the model's server.",
    "Mean logprob": "The mean logarithm of the chances of the reply's tokens. 0 is certainty.",
    Temperature: "How freely the reply was sampled. At 0 the likeliest token is always taken.",
    Position: "The token's place in the reply, from 1.",
    Id: "The token's number in the model's vocabulary.",
    Logprob: "The natural logarithm of the token's chance.",
    Chance: "How likely the model was to write this token here.",
  },
  Validation: {
    Validation: COMMON["Validation reward"],
    Tasks: "The held-out tasks. Each is run eval.samples times at every validation.",
    Result:
      "A task is failing if a sample missed, or earned too little, under the later weights. Better and worse compare its two mean rewards. A judged task has its share of wins against the base model, whose own is 0.5.",
    "Reward on this task":
      "The mean of its samples at each validation, or their share of wins before the judge.",
  },
  Gate: {
    Difference:
      "The candidate's mean reward minus production's, task by task, or its win rate minus one half. Each end of the bar holds with 95% confidence. The gate passes if the whole bar is to the right of the margin.",
    Reward: "The mean over the tasks that both models finished. A miss gets the lowest reward.",
    "Win rate": "The share of tasks on which the judge preferred this model. A tie counts as half.",
    "Calls kept":
      "The share of the model calls that the small model answered, so that production was not asked.",
    "Handed over":
      "Why production answered a call: the small model was unsure, its reply was cut_off or malformed, the call came after a tool_error, or it stayed with production after an earlier call. The routing guide has the other reasons.",
    Confidence:
      "How sure the small model is of a reply, from 0 to 1. A cascade drops a reply that is less sure than its threshold, and asks production.",
    "Against production":
      "The estimated mean reward at this threshold, minus production's on the same tasks.",
    "Bill for 1,000 tasks":
      "What production's provider would charge, from the tokens that it reported and its list price or --price. The small model's server is not included.",
    "Estimated bill":
      "Production's bill for 1,000 tasks, times the share of calls that are left to it.",
    "Server pays for itself at":
      "The tasks a month at which the saving equals the cost of the small model's server, which is --server-cost.",
    "The cascade's curve":
      "Each point on the line is one threshold, estimated from the validation tasks. The gate chose the one that it expected to save most, and then measured it and production on the test tasks, which are other tasks.",
    "Prompt tokens": "The mean for a rollout, as the model's server reported them.",
    "Completion tokens":
      "The mean for a rollout, thinking included, as the model's server reported them.",
    "Seconds, median":
      "The middle time of the rollouts that ran one at a time, so that it holds no queueing.",
    "Seconds, 95th percentile":
      "Of the rollouts that ran one at a time, 19 in 20 were quicker than this.",
    Tasks: "The tasks that both models finished.",
    "Each model": "Its mean reward on these tasks, or with only a judge its share of wins.",
    Change: "Whether the candidate did better or worse than production.",
    "95% interval": "Where the difference between the two models lies, on tasks of this kind.",
  },
};

const METRICS = {
  late_calls: "Model calls that came after their rollout had ended, and were refused.",
  truncated_rate: "The share of replies that ran out of tokens.",
  malformed_rate: "The share of tool calls that could not be parsed.",
  tool_error_rate: "The share of tool results that read as errors.",
  timeout_rate: "The share of attempts that ran out of time.",
  miss_rate: "The share of scored rollouts that were misses.",
  stuck_groups: "Groups in which no rollout succeeded, and for which a lesson was looked for.",
  teacher_tasks: "Tasks that the teacher newly ran for this step's lessons.",
  importance_ratio_trimmed: "The importance ratio without its outliers.",
  logprob_gap_max: "The largest gap between a token's logprob in the sampler and in the learner.",
  logprob_outliers: "The tokens whose logprobs in the sampler and the learner are far apart.",
  gradient_norm: "The length of the update's gradient.",
  learning_rate: "The rate that the update used.",
  optimizer_steps: "How many times the optimiser stepped in the update.",
  kept: "The share of the update that was kept: less than 1 if it was shrunk, and 0 if it was undone.",
  supervised_gradient_norm: "The length of the warm start's gradient.",
  supervised_optimizer_steps: "How many batches a step of the warm start trained on.",
  supervised_epochs: COMMON.Epochs,
};

/** `text`, to be explained as `name` is. */
export const term = (name, ...text) => h("span", { "data-term": name }, text.length ? text : name);
export const agentTerm = (name) => term(AGENTS, name);
export const metricTerm = (name) => term(Object.hasOwn(METRICS, name) ? name : OTHERS, name);

/** A fold-out with the meaning of each figure on a page, or null if it has none. */
export function explained(page, tab) {
  const meanings = new Map(Object.entries({ ...METRICS, ...COMMON, ...BY_TAB[tab] }));
  const used = new Map();
  for (const label of page.querySelectorAll(".facts dt, th, figure h3, [data-term]")) {
    const name = label.dataset.term ?? label.textContent;
    if (label.querySelector("[data-term]") || !meanings.has(name)) continue;
    label.title = meanings.get(name);
    used.set(name, meanings.get(name));
  }
  const entries = [...used].map(([name, meaning]) => h("div", h("dt", name), h("dd", meaning)));
  const summary = h("summary", "What these figures mean");
  return used.size ? h("details", summary, h("dl.panel.glossary", entries)) : null;
}
