"""Writes a CSV file of invented order notes, each with the four fields that a model should extract.

python examples/orders/write_orders.py orders.csv

As in a real export, some notes occur more than once.
"""

import csv
import random
import sys
from pathlib import Path

ITEMS = ["mug", "lamp", "towel", "notebook", "candle", "pillow", "basket", "plate", "blanket", "vase", "apron", "bowl"]
COLORS = ["red", "blue", "green", "white", "black", "yellow", "grey", "pink"]
WORDS = {2: ["two", "a pair of"], 3: ["three"], 4: ["four"], 5: ["five"], 6: ["six", "half a dozen"], 12: ["a dozen"]}
OPENINGS = ["Please send {}.", "Hi, I'd like {}.", "Can we get {}?", "Order: {}.", "We need {} for the shop."]
DELIVERY = {
    True: ["It's urgent.", "Ship overnight.", "Needed by tomorrow!", "As fast as you can.", "Express, please."],
    False: ["No rush.", "Next month is fine.", "Regular post is OK.", "No need for express.", ""],
}


def invent_order(rng: random.Random) -> dict[str, object]:
    """Return a note and its fields. The note is plain, corrects itself, or also names what is not wanted."""
    item, other_item = rng.sample(ITEMS, 2)
    color, other_color = rng.sample(COLORS, 2)
    quantity, other_quantity = rng.sample(sorted(WORDS), 2)
    express, kind = rng.random() < 0.5, rng.choice(["plain", "corrected", "distractor"])

    def spell(number: int) -> str:
        return rng.choice([str(number), *WORDS[number]])

    wanted, remark = f"{spell(quantity)} {color} {item}s", ""
    if kind == "corrected" and rng.random() < 0.5:
        wanted, remark = f"{spell(other_quantity)} {color} {item}s", f"Sorry, make that {quantity}."
    elif kind == "corrected":
        wanted, remark = f"{spell(quantity)} {other_color} {item}s", f"Actually, {color} ones instead."
    sentences = [rng.choice(OPENINGS).format(wanted), remark, rng.choice(DELIVERY[express])]
    if kind == "distractor":
        sentences.insert(rng.choice([0, 1]), f"The {other_color} {other_item}s from last time were fine.")
    note = " ".join(filter(None, sentences))
    return {"note": note, "item": item, "color": color, "quantity": quantity, "express": express, "kind": kind}


def main(file: Path) -> None:
    rng = random.Random(0)
    orders = [invent_order(rng) for _ in range(500)]
    orders += rng.sample(orders, 100)
    rng.shuffle(orders)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(orders[0]))
        writer.writeheader()
        writer.writerows(orders)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
