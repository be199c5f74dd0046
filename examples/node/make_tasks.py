"""Writes tasks.csv and test.csv: messages from templates, each about one order and one product."""

import csv
import random
from pathlib import Path

MESSAGES = (
    "Order {order} has not arrived after {n} days, and I need the {product}.",
    "I bought a {product} for {n} euros in order {order}, and it is broken.",
    "Please cancel order {order}. I no longer need the {product}.",
    "I was charged {n} euros too much for my {product} (order {order}).",
    "Can you send the {product} in order {order} to flat {n} instead?",
    "The {product} from order {order} is the wrong colour.",
)
PRODUCTS = ("lamp", "kettle", "chair", "jacket", "monitor", "pillow")

rng = random.Random(0)
orders = rng.sample(range(1000, 10_000), 80)
unused = [order for order in range(1000, 10_000) if order not in orders]
for name, numbers in (("tasks.csv", orders), ("test.csv", unused[::100])):
    with Path(__file__).with_name(name).open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["prompt", "order", "product"])
        for order in numbers:
            product, n = rng.choice(PRODUCTS), rng.randint(2, 30)
            table.writerow(
                [rng.choice(MESSAGES).format(order=order, product=product, n=n), order, product]
            )
