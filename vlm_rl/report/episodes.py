"""The episode browser's cards: a sample of the held-out rows and of the training groups, within a budget of bytes."""

import base64
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

import pyarrow.parquet as pq

from vlm_rl.report.runs import Run, reading
from vlm_rl.report.sizes import as_text, clip, script_json, spread
from vlm_rl.tracking.episodes import read_step, step_file, step_parts
from vlm_rl.tracking.files import Record

BUDGET_BYTES = 4_000_000  # of text and images together
MOST_STEPS = 42
MOST_GROUPS = 8  # a step
MOST_ROWS = 200  # of the evaluation
MOST_REPLIES = 16  # a group
TEXT_LENGTH = 4000

_COLUMNS = [
    *("index", "env", "category", "prompt", "ground_truth", "image_digests", "reward", "reward_parts", "advantage"),
    *("info", "stop_reason", "scripted", "turn_observations", "turn_image_digests", "turn_replies", "turn_rewards"),
]


def browser_of(run: Run) -> Record:
    thumbnails = {path.stem: path for path in (run.folder / "thumbnails").glob("*.jpg")}
    held_out = _held_out_cards(run, thumbnails)
    # Taken in turns, so that a budget that runs out thins them all alike. The last step matters most.
    training = _in_turns([_training_cards(run, step, thumbnails) for step in reversed(_sampled_steps(run))])
    cards, images, left = [], dict[str, str](), BUDGET_BYTES
    for card in _in_turns([held_out, training]):
        new = {digest: thumbnails[digest] for digest in _digests(card) if digest in thumbnails and digest not in images}
        size = sum(path.stat().st_size * 4 // 3 + 50 for path in new.values())
        if size < left and (size := size + len(script_json(card).encode(errors="replace"))) < left:
            left -= size
            cards.append(card)
            images |= {digest: base64.b64encode(path.read_bytes()).decode() for digest, path in new.items()}
    cards.sort(key=lambda card: (card["step"] is not None, card["step"] or 0))
    return {"cards": cards, "images": images, "note": _sample_note(run, cards)}


def read_column(path: Path, name: str) -> list:
    with reading(path):
        return [row[name] for row in read_step(path, [name])]


def read_groups(path: Path, key: str, wanted: Collection[int], columns: Sequence[str]) -> dict[int, list[Record]]:
    """The episodes whose `key` is one of `wanted`. An evaluation's file may be far too large to read at once."""
    groups: dict[int, list[Record]] = defaultdict(list)
    for part in step_parts(path):
        with reading(part):
            for batch in pq.ParquetFile(part).iter_batches(1024, columns=list({key, *columns})):
                for row in batch.filter([value in wanted for value in batch[key].to_pylist()]).to_pylist():
                    groups[row[key]].append(row)
    return groups


def _sampled_steps(run: Run) -> list[int]:
    steps = [record["step"] for record in run.metrics]
    pictured = [record["step"] for record in run.metrics if record.get("episodes/thumbnails")]
    return spread(sorted({*(pictured or steps), *steps[-1:]}), MOST_STEPS)


def _choose(path: Path, key: str, count: int, thumbnails: Collection[str]) -> list[int]:
    """Values of `key`, first those whose images were kept."""
    digests = dict(zip(read_column(path, key), read_column(path, "image_digests"), strict=True))
    pictured = spread([value for value, own in digests.items() if all(one in thumbnails for one in own)], count)
    return pictured + spread(sorted(digests.keys() - set(pictured)), count - len(pictured))


def _training_cards(run: Run, step: int, thumbnails: Collection[str]) -> list[Record]:
    path = step_file(run.folder / "episodes", step)
    slots = _choose(path, "slot", MOST_GROUPS, thumbnails)
    groups = read_groups(path, "slot", set(slots), _COLUMNS)
    return [_card(step, groups[slot][0], [_column("", groups[slot], main=True)]) for slot in slots]


def _held_out_cards(run: Run, thumbnails: Collection[str]) -> list[Record]:
    files = {title: run.evaluation_file(name) for name, title in run.titles.items() if name in run.results}
    if not files:
        return []
    main = list(files)[-1]
    indices = _choose(files[main], "index", MOST_ROWS, thumbnails)
    if "model" in run.results:
        files["With another row's images"] = run.evaluation_file("model", "shuffled_images")
    sides = {title: read_groups(path, "index", set(indices), _COLUMNS) for title, path in files.items()}
    cards = []
    for index in indices:
        first, columns = sides[main][index][0], []
        for title, groups in sides.items():
            if rows := groups[index]:
                own = rows[0]["image_digests"]
                columns.append(_column(title, rows, title == main, own if own != first["image_digests"] else []))
        cards.append(_card(None, first, columns))
    return cards


def _card(step: int | None, row: Record, columns: list[Record]) -> Record:
    truth = json.loads(row["ground_truth"])
    with suppress(ValueError, RecursionError):  # labels are often JSON within JSON
        if isinstance(truth, str) and isinstance(labels := json.loads(truth), dict):
            truth = labels
    if isinstance(truth, dict):
        truth = ", ".join(f"{name}: {as_text(value)}" for name, value in truth.items())
    return {
        "step": step,
        "row": row["index"],
        "env": row["env"],
        "category": row["category"] and clip(row["category"]),
        "prompt": clip(row["prompt"] or "", TEXT_LENGTH),
        "truth": None if truth is None else clip(as_text(truth), TEXT_LENGTH // 4),
        "images": row["image_digests"],
        "columns": columns,
    }


def _column(title: str, rows: Sequence[Record], main: bool, images: Sequence[str] = ()) -> Record:
    """The reward filter looks at a card's `main` column."""
    episodes = [_episode(row) for row in rows[:MOST_REPLIES]]
    return {"title": title, "main": main, "images": images, "episodes": episodes, "count": len(rows)}


def _episode(row: Record) -> Record:
    names = ("turn_observations", "turn_image_digests", "turn_replies", "turn_rewards")
    turns = [
        {"shown": clip(shown or "", TEXT_LENGTH), "images": images, "reply": clip(reply, TEXT_LENGTH), "reward": reward}
        for shown, images, reply, reward in zip(*(row[name] for name in names), strict=True)
    ]
    info = {key: value for key, value in json.loads(row["info"]).items() if not key.startswith("reward/")}
    return {
        **{name: row[name] for name in ("reward", "advantage", "stop_reason", "scripted")},
        "turns": turns,
        "parts": json.loads(row["reward_parts"]),
        "info": clip("\n".join(f"{key}: {as_text(value)}" for key, value in info.items()), TEXT_LENGTH // 4),
    }


def _digests(card: Record) -> Iterator[str]:
    yield from card["images"]
    for column in card["columns"]:
        yield from column["images"]
        yield from (digest for episode in column["episodes"] for turn in episode["turns"] for digest in turn["images"])


def _in_turns(lists: Iterable[Sequence[Record]]) -> list[Record]:
    return [card for card in chain.from_iterable(zip_longest(*lists)) if card]


def _sample_note(run: Run, cards: Sequence[Record]) -> str:
    shown = {True: 0, False: 0}
    for card in cards:
        shown[card["step"] is None] += sum(len(column["episodes"]) for column in card["columns"] if column["main"])
    evaluated = (run.results.get("model") or run.results.get("baseline", {})).get("episodes", 0)
    trained = sum(record.get("episodes/count", 0) for record in run.metrics)
    counts = [(shown[True], evaluated, "held-out"), (shown[False], trained, "training")]
    text = " and ".join(f"{own:,} of {total:,} {kind} episodes" for own, total, kind in counts if total)
    if any(own < total for own, total, _ in counts):
        return f"A sample: {text}. The folder's parquet files hold them all."
    return text and f"Every episode: {text}."
