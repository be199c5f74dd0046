// Reads a customer's message as {"prompt": ...}, and prints the order and product that it is about.
import { json } from "node:stream/consumers";
import OpenAI from "openai";

const ask = (text) => ({ role: "user", content: `${text}\nName the order and the product.` });

const { prompt } = await json(process.stdin);
const reply = await new OpenAI().chat.completions.create({
  model: "gpt-4o-mini",
  messages: [
    ask("I paid 40 euros for a radio in order 5127, and it is late."),
    { role: "assistant", content: "5127 radio" },
    ask(prompt),
  ],
});
const [order, ...product] = (reply.choices[0].message.content ?? "").trim().split(" ");
console.log(JSON.stringify({ order, product: product.join(" ") }));
