"""Writes train.jsonl, validation.jsonl and test.jsonl. No order or message is in two of them."""

import json
import random
from pathlib import Path

from server import status_of
from teacher import action_for

ITEMS = ("lamp", "kettle", "chair", "jacket", "monitor", "pillow", "radio", "tent", "rug", "desk")
CITIES = ("Lyon", "Lagos", "Haifa", "Izmir", "Porto", "Osaka", "Lima", "Perth", "Cork", "Oslo")
UNWANTED = (
    "I no longer want the {item}.",
    "I changed my mind about the {item}.",
    "I bought the {item} by mistake.",
    "Take the {item} back, please.",
    "I found a cheaper {item} elsewhere.",
)
ELSEWHERE = (
    "Please send my {item} to {city} instead.",
    "I have moved to {city} and need the {item} there.",
    "The {item} should go to {city}.",
    "Can you deliver the {item} in {city}?",
)
GREETINGS = ("", "Hi. ", "Hello! ", "Good morning. ")
NUMBERS = ("", "", " It is order {order}.", " My order is {order}.")

dice = random.Random(0)
tasks = {}
orders = dice.sample(range(1000, 10000), 400)
orders += [order for order in range(1000, 10000, 40) if order not in orders]
for order in orders:
    city = dice.choice(CITIES) if dice.random() < 0.45 else None
    words = dice.choice(GREETINGS) + dice.choice(ELSEWHERE if city else UNWANTED)
    prompt = (words + dice.choice(NUMBERS)).format(item=dice.choice(ITEMS), city=city, order=order)
    action = action_for(status_of(order), city)
    expected = f"{action} {order}" + (f" {city}" if action == "redirect" else "")
    tasks.setdefault(prompt, {"prompt": prompt, "order": order, "expected": expected})

rows = list(tasks.values())
for name, some in (("validation", rows[:50]), ("train", rows[50:290]), ("test", rows[290:490])):
    lines = (json.dumps(row) + "\n" for row in some)
    (Path(__file__).parent / f"{name}.jsonl").write_text("".join(lines))
