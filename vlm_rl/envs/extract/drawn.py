"""Synthetic receipts with a shop, a date and a total, beside a larger amount that was paid."""

import json
from collections.abc import Iterator

from vlm_rl.envs.drawing import Record, canvas, deal, draw_text, drawn_set, jitter, record, scene_rng

_NAMES = ("Maple", "Harbor", "Sunrise", "Corner", "Golden", "River", "Union", "Cedar")
_TRADES = ("Bakery", "Books", "Market", "Cafe", "Garage")


def _scene(split: str, scene: int) -> Iterator[Record]:
    rng, image = scene_rng("extract", split, scene), canvas()
    company = f"{deal(_NAMES, 'name', split, scene)} {deal(_TRADES, 'trade', split, scene)}"
    date = f"{rng.randint(1, 28):02}/{rng.randint(1, 12):02}/{rng.randint(2015, 2025)}"
    total = f"{rng.randint(100, 4999) / 100:.2f}"
    lines = [company, f"Date: {date}", f"Total: {total}", f"Cash: {rng.choice((50, 60, 100))}.00"]
    for number, line in enumerate(lines):
        draw_text(image, line, jitter(rng, (256, 90 + 110 * number), 14), 46)
    answer = json.dumps({"company": company, "date": date, "total": total})
    yield record("extract", [image], "Give this receipt's company, date and total as JSON.", answer, "receipt")


draw = drawn_set(_scene)
