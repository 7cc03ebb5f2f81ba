"""The edit distance between a reply and the true transcript."""

import re
from typing import Any
from unicodedata import normalize

from rapidfuzz.distance import Levenshtein

from vlm_rl.envs.answers import without_thinking
from vlm_rl.errors import BadRow
from vlm_rl.types import Metrics, Reply, Task

_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


def transcript_of(ground_truth: Any) -> str:
    if type(ground_truth) not in (str, int):  # a float has lost its spelling
        fix = 'give the transcript as text, or "" for an image with no text'
        raise BadRow(f"reward_model.ground_truth is {ground_truth!r:.100}: {fix}")
    return str(ground_truth)


def similarity(reply: Reply, task: Task) -> Metrics:
    """1 less the edit distance over the length of the longer text."""
    truth = _folded(transcript_of(task.row.ground_truth))
    given = _folded(_unwrapped(reply.text, truth))
    distance = Levenshtein.distance(given, truth)
    score = 1 - distance / max(len(given), len(truth), 1)
    return {"score": score, "cer": distance / max(len(truth), 1), "accuracy": float(distance == 0)}


def _unwrapped(text: str, truth: str) -> str:
    """Tags and a code fence are removed, unless the page itself has them. "Answer:" and emphasis are always text."""
    if "<think>" not in truth and "</think>" not in truth:
        text = without_thinking(text)
    if "<answer>" not in truth and "</answer>" not in truth:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    fenced = None if truth.startswith("```") else _FENCED.fullmatch(text.strip())
    return fenced[1] if fenced else text


def _folded(text: str) -> str:
    return " ".join(normalize("NFC", text).split())
