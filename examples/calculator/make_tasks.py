"""Writes train.jsonl, validation.jsonl and test.jsonl. No pair of numbers is in two of them."""

import json
import random
from pathlib import Path

NAMES = ["Mia", "Omar", "Lena", "Ravi", "Sofia", "Ken", "Zara", "Tom", "Ines", "Yusuf"]
THINGS = ["apples", "stamps", "marbles", "books", "coins", "pencils", "shells", "cards", "eggs"]
WORDINGS = {
    "+": [
        "{name} has {a} {things} and buys {b} more. How many does {name} have now?",
        "There are {a} red {things} and {b} green {things}. How many are there in total?",
        "{name} found {a} {things} on Monday and {b} on Tuesday. How many is that altogether?",
        "A box holds {a} {things}. {name} adds another {b}. How many are in the box?",
        "What is the sum of {a} and {b}?",
        "{name} owns {a} {things} and gets {b} more as a gift. What is the new total?",
    ],
    "-": [
        "{name} has {a} {things} and gives away {b}. How many are left?",
        "A shop had {a} {things} and sold {b}. How many remain?",
        "Out of {a} {things}, {b} went missing. How many does {name} still have?",
        "There were {a} {things} on a table until {name} removed {b}. How many remain?",
        "What is {a} minus {b}?",
        "{name} started with {a} {things} and used {b} of them. How many are left over?",
    ],
    "*": [
        "{name} has {a} bags with {b} {things} in each. How many {things} is that?",
        "One crate holds {a} {things}. How many {things} fit in {b} crates?",
        "{name} collects {a} {things} every day for {b} days. How many does {name} collect?",
        "There are {a} rows of {b} {things}. How many {things} are there?",
        "What is {a} times {b}?",
        "{name} buys {a} {things} at {b} cents apiece. What is the cost in cents?",
    ],
    "/": [
        "{name} shares {a} {things} equally among {b} friends. How many does each get?",
        "{a} {things} are split evenly into {b} piles. How many are in one pile?",
        "{name} divides {a} {things} between {b} jars. How many go in each jar?",
        "If {a} {things} are shared equally by {b} children, how many does one child get?",
        "What is {a} divided by {b}?",
        "{name} splits {a} {things} into {b} equal groups. How big is each group?",
    ],
}


def numbers(sign, rng):
    """The two numbers of a problem, and its answer."""
    large, small = rng.randint(11, 60), rng.randint(2, 39 if sign in "+-" else 12)
    whole = large + small if sign in "+-" else large * small
    return (large, small, whole) if sign in "+*" else (whole, small, large)


def problems(count, rng, used):
    while count:
        sign = "+-*/"[count % 4]
        a, b, answer = numbers(sign, rng)
        if (a, b) not in used:
            used.add((a, b))
            count -= 1
            words = {"name": rng.choice(NAMES), "things": rng.choice(THINGS), "a": a, "b": b}
            yield {"prompt": rng.choice(WORDINGS[sign]).format(**words), "answer": str(answer)}


def main(folder):
    rng, used = random.Random(0), set()
    for name, count in (("validation", 100), ("train", 400), ("test", 200)):
        lines = [json.dumps(row) + "\n" for row in problems(count, rng, used)]
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(__file__).parent)
