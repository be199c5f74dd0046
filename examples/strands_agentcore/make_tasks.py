"""Writes train.jsonl, validation.jsonl and test.jsonl. No order number is in two of them."""

import json
import random
from pathlib import Path

QUESTIONS = (
    "Where is order {order}?",
    "Any news on order {order}?",
    "Has order {order} left yet?",
    "Please check order {order} for me.",
    "I bought {count} mugs in order {order}. Where are they?",
    "It has been {count} days. What happened to order {order}?",
    "Order {order} had {count} books in it. What is its status?",
    "I have asked {count} times about order {order}.",
)

dice = random.Random(0)
orders = dice.sample(range(100, 1000), 96)
unused = [order for order in range(100, 1000) if order not in orders]
splits = {"train": orders[:72], "validation": orders[72:], "test": unused[::8]}
for name, numbers in splits.items():
    with (Path(__file__).parent / f"{name}.jsonl").open("w") as file:
        for order in numbers:
            prompt = dice.choice(QUESTIONS).format(order=order, count=dice.randint(2, 9))
            print(json.dumps({"prompt": prompt, "order": order}), file=file)
