"""Models whose truth is known, put through the real verdict: python -m tests.evaluation.simulated RUNS

An image gives each label a noisy score, and a model says the label whose score plus bias is highest.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from vlm_rl.evaluation import Evaluation
from vlm_rl.evaluation.rows import clusters_of
from vlm_rl.tracking.episodes import step_file

NAMES = "apple pear plum kiwi lime lemon melon mango onion leek".split()  # noqa: SIM905
BLIND = ("unchanged", "prior", "renamed", "bias", "format", "silent", "shared images")
SEEING = ("sees better", "sees better, less biased")


def replies_of(kind, random, rows=200):
    """The labels, each row's image, and the replies before and after training."""
    size = int(random.choice([2, 4, 10]))
    prior = random.dirichlet(np.full(size, 4.0))
    image = np.arange(rows) // (5 if kind == "shared images" else 1)
    labels = random.choice(size, rows, p=prior)[image]
    noise, signal, bias = random.normal(size=(rows, size))[image], random.uniform(0.8, 1.6), random.normal(0, 1, size)

    def say(signal, bias):
        drift = 0.3 * random.normal(size=(rows, size))[image]  # training moves every score a little
        return np.array(NAMES, object)[(signal * np.eye(size)[labels] + noise + drift + bias).argmax(axis=1)]

    best = np.log(prior) / signal
    before, after = say(signal, best), say(signal, best)
    if kind == "prior":
        before, after = say(0, bias), say(0, 10 * best)
    elif kind == "renamed":
        before = np.array([NAMES[(NAMES.index(name) + 1) % size] for name in before])
    elif kind in ("bias", "shared images"):
        before = say(signal, bias)
    elif kind == "format":
        before = np.where(random.random(rows) < 0.7, "I think that it shows some " + before + "s", before)
    elif kind == "silent":
        before = np.where(random.random(rows) < 0.4, "I cannot tell", before)
    elif kind in SEEING:
        before, after = say(signal, best if kind == "sees better" else bias / 2), say(signal + 1.2, best)
    return [NAMES[label] for label in labels], image, before, after


def evaluation_of(labels, images, replies, **columns):
    evaluation = Evaluation({}, clusters=clusters_of({row: [image] for row, image in enumerate(images)}))
    rows = [
        {
            "index": row,
            "prompt": "<image>Which?",
            "ground_truth": json.dumps(label),
            "image_digests": [str(image)],
            "turn_replies": [reply],
            "reward": float(reply == label),
            "info": json.dumps({"accuracy": float(reply == label)}),
            **{name: values[row] for name, values in columns.items()},
        }
        for row, (label, image, reply) in enumerate(zip(labels, images, replies, strict=True))
    ]
    evaluation.episodes.add(rows)
    evaluation.results = dict.fromkeys(("reward", "accuracy"), np.mean([row["reward"] for row in rows]))
    return evaluation


def judged(model, baseline):
    with tempfile.TemporaryDirectory() as folder:
        baseline.episodes.write(step_file(Path(folder, "evaluations"), 0, "baseline"), 0)
        model.compare_with(Path(folder), baseline.results)
    return model.results


def claims(kind, runs):
    """How many runs get each good mark."""
    counts = dict.fromkeys(("gain", "relabelled_baseline", "seeing"), 0)
    for seed in range(runs):
        labels, images, before, after = replies_of(kind, np.random.default_rng([seed, *kind.encode()]))
        results = judged(evaluation_of(labels, images, after), evaluation_of(labels, images, before))
        for finding in results["verdict"]:
            counts[finding["check"]] = counts.get(finding["check"], 0) + (finding["level"] == "good")
    return counts


if __name__ == "__main__":
    for kind in (*BLIND, *SEEING):
        print(kind, claims(kind, int(sys.argv[1])), flush=True)
