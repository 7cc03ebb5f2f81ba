"""Builds the episode browser's cards from a sample of validation rows and training groups, within a size limit."""

import base64
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

import pyarrow.parquet as pq

from vlm_rl.evaluation.rows import SHOWN_ROWS, changes, rows_to_show, same_rows
from vlm_rl.report.runs import MODELS, Run, reading
from vlm_rl.report.sizes import as_text, clip, script_json, spread
from vlm_rl.tracking.episodes import read_step, step_file, step_parts
from vlm_rl.tracking.files import Record
from vlm_rl.types import DRAWING
from vlm_rl.utils.secrets import without_known_secrets

HELD_OUT_BYTES = 7_000_000  # of text and images together
BUDGET_BYTES = 3_000_000  # for the other cards
MAX_STEPS = 42
MAX_GROUPS = 8  # per step
MAX_ROWS = SHOWN_ROWS
MAX_REPLIES = 16  # per group
TEXT_LENGTH = 4000

CardName = tuple[int | None, int]  # a step and a slot, or None and a held-out row

_COLUMNS = [
    *("index", "env", "category", "prompt", "ground_truth", "image_digests", "reward", "reward_parts", "advantage"),
    *("info", "stop_reason", "scripted", "turn_observations", "turn_image_digests", "turn_replies", "turn_rewards"),
    *("turn_advantages", "turn_context_images"),
]


def browser_of(run: Run, linked: Collection[CardName] = (), needed: Collection[CardName] = ()) -> Record:
    """`linked` are cards that another part of the page leads to. Those that are `needed` get their room first."""
    thumbnails = {path.stem: path for path in (run.folder / "thumbnails").glob("*.jpg")}
    held_out, also = _held_out_cards(run, {number for step, number in linked if step is None})
    # The steps are interleaved, so the size limit cuts them all equally. The last step comes first.
    steps = sorted({*_sampled_steps(run), *(step for step, _ in linked if step is not None)}, reverse=True)
    training = _interleaved([_training_cards(run, step, thumbnails, linked) for step in steps])
    first, second = _Budget(HELD_OUT_BYTES, thumbnails), _Budget(BUDGET_BYTES, thumbnails)
    cards = first.take(card for card in (*held_out, *also, *training) if _name(card) in needed)
    for budget, own in ((first, held_out), (second, _interleaved([also, training]))):
        cards += budget.take(card for card in own if _name(card) not in needed)
    for card in cards:  # the images of the shuffled-image control have the lowest priority
        first.take_images(digest for column in card["columns"] for digest in column["images"])
    cards.sort(key=lambda card: (card["step"] is not None, card["step"] or 0, card["number"]))
    images = {digest: base64.b64encode(thumbnails[digest].read_bytes()).decode() for digest in first.kept | second.kept}
    return {"cards": without_known_secrets(cards, run.secrets), "images": images, "note": _sample_note(run, cards)}


class _Budget:
    def __init__(self, size: int, thumbnails: Mapping[str, Path]) -> None:
        self._left, self._thumbnails, self.kept = size, thumbnails, set[str]()

    def take(self, cards: Iterable[Record]) -> list[Record]:
        """Return the cards that fit in the budget together with their images."""
        return [one for one in cards if self.take_images(_digests(one), len(script_json(one).encode(errors="replace")))]

    def take_images(self, digests: Iterable[str], text_size: int = 0) -> bool:
        new = {digest for digest in digests if digest in self._thumbnails} - self.kept
        size = text_size + sum(self._thumbnails[digest].stat().st_size * 4 // 3 + 50 for digest in new)
        if fits := size <= self._left:
            self._left -= size
            self.kept |= new
        return fits


def numbers_in_shown_evaluation(run: Run, name: str) -> dict[int, int]:
    """Map the row indexes of one evaluation to those of the latest evaluation, which the cards use."""
    return same_rows(run.evaluated_rows(name), run.evaluated_rows(run.latest))


def read_groups(
    path: Path, key: str, wanted: Collection[int | None], columns: Sequence[str]
) -> dict[int, list[Record]]:
    """Return the episodes whose `key` is in `wanted`. The file may be too large to read at once."""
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
    return spread(sorted({*(pictured or steps), *steps[-1:]}), MAX_STEPS)


def _choose(path: Path, key: str, count: int, thumbnails: Collection[str]) -> list[int]:
    """Choose values of `key`, preferring those whose images were saved."""
    with reading(path):
        digests = {row[key]: row["image_digests"] for row in read_step(path, [key, "image_digests"])}
    pictured = spread([value for value, own in digests.items() if all(one in thumbnails for one in own)], count)
    return pictured + spread(sorted(digests.keys() - set(pictured)), count - len(pictured))


def _training_cards(run: Run, step: int, thumbnails: Collection[str], linked: Collection[CardName]) -> list[Record]:
    path = step_file(run.folder / "episodes", step)
    slots = _choose(path, "slot", MAX_GROUPS, thumbnails)
    slots += sorted({slot for own, slot in linked if own == step} - set(slots))
    groups = read_groups(path, "slot", set(slots), _COLUMNS)
    return [_card(step, groups[slot][0], [_column("", groups[slot], main=True)]) for slot in slots]


def _held_out_cards(run: Run, linked: Collection[int]) -> tuple[list[Record], list[Record]]:
    """Return the cards of the most informative rows, and the cards of the other `linked` rows."""
    main = run.latest
    rows = run.evaluated_rows(main)
    before = run.evaluated_rows("baseline") if main != "baseline" else []
    chosen, change = rows_to_show(rows, before, MAX_ROWS), changes(rows, before)
    indices = chosen + sorted(set(linked) - set(chosen))
    same = {index: index for index in indices}
    earlier = [name for name in MODELS[: MODELS.index(main)] if name in run.results]
    sides = [
        (run.titles[name], run.evaluation_file(name), same_rows(rows, run.evaluated_rows(name))) for name in earlier
    ]
    sides.append((run.titles[main], run.evaluation_file(main), same))
    if main == "model":
        sides.append(("With another row's images", run.evaluation_file("model", "shuffled_images"), same))
        sides.append(("With the frames shuffled", run.evaluation_file("model", "shuffled_frames"), same))
    found = {}
    for title, path, numbers in sides if rows else ():
        groups = read_groups(path, "index", {numbers.get(index) for index in indices}, _COLUMNS)
        found[title] = {index: groups[numbers[index]] for index in indices if numbers.get(index) in groups}
    cards = []
    for index in indices:
        first, columns = found[run.titles[main]][index][0], []
        for title, groups in found.items():
            if own := groups.get(index):
                borrowed = own[0]["image_digests"] if own[0]["image_digests"] != first["image_digests"] else []
                columns.append(_column(title, own, title == run.titles[main], borrowed))
        cards.append(_card(None, first, columns) | {"change": change.get(index)})
    return cards[: len(chosen)], cards[len(chosen) :]


def _card(step: int | None, row: Record, columns: list[Record]) -> Record:
    truth = json.loads(row["ground_truth"])
    with suppress(ValueError, RecursionError):  # labels are often JSON within JSON
        if isinstance(truth, str) and isinstance(labels := json.loads(truth), dict):
            truth = labels
    if isinstance(truth, dict):
        truth = ", ".join(f"{name}: {as_text(value)}" for name, value in truth.items())
    return {
        "step": step,
        "number": row["index" if step is None else "slot"],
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
    episodes = [_episode(row) for row in rows[:MAX_REPLIES]]
    return {"title": title, "main": main, "images": images, "episodes": episodes, "count": len(rows)}


def _episode(row: Record) -> Record:
    names = ("turn_observations", "turn_image_digests", "turn_replies", "turn_rewards")
    turns = [
        {"shown": clip(shown or "", TEXT_LENGTH), "images": images, "reply": clip(reply, TEXT_LENGTH), "reward": reward}
        for shown, images, reply, reward in zip(*(row[name] for name in names), strict=True)
    ]
    for turn, count in zip(turns, row.get("turn_context_images") or (), strict=False):  # before format 3 there is none
        turn["context_images"] = count
    info = {key: value for key, value in json.loads(row["info"]).items() if not key.startswith("reward/")}
    # Before format 3 there is only the episode's mean, which says nothing of one turn among several.
    of_turns = row.get("turn_advantages") or [row["advantage"] if len(turns) == 1 else None] * len(turns)
    for turn, advantage, shown in zip(turns, of_turns, row["turn_observations"], strict=True):
        turn["advantage"] = advantage
        # After an image has left the context, a turn's digests begin with the earlier images that followed it.
        if (count := (shown or "").count("<image>")) and "<video>" not in shown:
            turn["images"] = turn["images"][-count:]
    drawing, error = info.pop(DRAWING, None), info.pop("error", None)
    return {
        **({"drawing": drawing} if isinstance(drawing, dict) else {}),
        **({"error": clip(as_text(error), TEXT_LENGTH)} if error else {}),
        **{name: row[name] for name in ("reward", "advantage", "stop_reason", "scripted")},
        "turns": turns,
        "parts": json.loads(row["reward_parts"]),
        "info": clip("\n".join(f"{key}: {as_text(value)}" for key, value in info.items()), TEXT_LENGTH // 4),
    }


def _name(card: Record) -> CardName:
    return card["step"], card["number"]


def _digests(card: Record) -> Iterator[str]:
    yield from card["images"]
    for column in card["columns"]:
        yield from (digest for episode in column["episodes"] for turn in episode["turns"] for digest in turn["images"])


def _interleaved(lists: Iterable[Sequence[Record]]) -> list[Record]:
    return [card for card in chain.from_iterable(zip_longest(*lists)) if card]


def _sample_note(run: Run, cards: Sequence[Record]) -> str:
    shown = {True: 0, False: 0}
    for card in cards:
        shown[card["step"] is None] += sum(len(column["episodes"]) for column in card["columns"] if column["main"])
    evaluated = run.results.get(run.latest, {}).get("episodes", 0)
    trained = sum(record.get("episodes/count", 0) for record in run.metrics)
    counts = [(shown[True], evaluated, "held-out"), (shown[False], trained, "training")]
    text = " and ".join(f"{own:,} of {total:,} {kind} episodes" for own, total, kind in counts if total)
    if any(own < total for own, total, _ in counts):
        kept = " Held-out rows include the worst, the best and the most changed." * (shown[True] < evaluated)
        return f"A sample: {text}.{kept} The folder's parquet files hold them all."
    return text and f"Every episode: {text}."
