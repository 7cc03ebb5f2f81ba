"""What an evaluation shows, in plain words."""

from collections.abc import Iterator, Sequence

from vlm_rl.envs.rewards import NO_REWARD
from vlm_rl.evaluation.uncertainty import SIGNIFICANCE
from vlm_rl.tracking.console import quoted
from vlm_rl.tracking.files import Record
from vlm_rl.tracking.symptoms import COLLAPSE_SHARE

REGRESSIONS_SHOWN = 8
NO_RL_STEP = "These results follow no RL step, so any gain comes from supervised training."

_Finding = tuple[str, str, str]  # check, level, text


def verdict(results: Record, baseline: Record | None = None, warm_start: Record | None = None) -> list[Record]:
    seeing, gains = list(_seeing(results)), [*_gain(results, baseline), *_rl_gain(results, warm_start)]
    of_reward = [*gains, *seeing, *_images(results, seeing), *_frames(results)]
    of_reward += _constant_answer(results)
    if "judged_by" in results:
        text = "No reward part with a weight applies to evaluation, so only accuracy is compared, if it is logged."
        of_reward = [("gain", "info", text), *gains, *seeing]
    findings = [
        *_training_rows(results),
        *_teacher(results, baseline),
        *([] if f"reward/{NO_REWARD}" in results else of_reward),
        *_other_sets(results, baseline),
        *_regressions(results),
        *_faults(results),
    ]
    if results.get("training_rows"):
        findings = [(check, "info" if level == "good" else level, text) for check, level, text in findings]
    return [{"check": check, "level": level, "text": text} for check, level, text in findings]


def _training_rows(results: Record) -> Iterator[_Finding]:
    if results.get("training_rows"):
        text = "These are training results: every row has the images and the question of a training row."
        yield "training_rows", "warning", f"{text} They say nothing of new data. Evaluate on other rows."
    if count := results.get("skipped_training_rows"):
        text = f"{count} of the validation rows have the images and the question of a training row, and are left out."
        yield "training_rows", "info", text


def _teacher(results: Record, baseline: Record | None) -> Iterator[_Finding]:
    if baseline and (gap := results.get("differences", {}).get("baseline", {}).get("distill/kl")):
        change = f"from {baseline['distill/kl']:.3f} to {results['distill/kl']:.3f} nats a token"
        if gap["p_value"] >= SIGNIFICANCE:
            yield "teacher", "warning", f"KL to the teacher went {change}, which is within noise {_evidence(gap)}."
        else:
            level, went = ("good", "fell") if gap["mean"] < 0 else ("bad", "rose")
            yield "teacher", level, f"KL to the teacher {went} {change}, which is more than noise {_evidence(gap)}."


def _gain(results: Record, baseline: Record | None) -> Iterator[_Finding]:
    if baseline is None:
        return
    gaps = results.get("differences", {}).get("baseline")
    if not gaps:
        yield "gain", "info", "The model and the baseline have no scored row in common, so they are not compared."
        return
    has_both = results.get("supervised_steps") and results["rl_steps"]
    for level, metric, change in _changes(results, baseline, gaps, " over the warm start and RL" if has_both else ""):
        yield "gain", level, f"{metric.title()} {change}."


def _rl_gain(results: Record, warm_start: Record | None) -> Iterator[_Finding]:
    if not results.get("supervised_steps"):
        return
    if not (steps := results["rl_steps"]):
        yield "rl_gain", "info", NO_RL_STEP
    elif not warm_start or not (gaps := results["differences"].get("warm_start")):
        yield "rl_gain", "info", "The warm start was not evaluated on these rows, so what RL added is not known."
    else:
        for level, metric, change in _changes(results, warm_start, gaps):
            yield (
                "rl_gain",
                level,
                f"In the {steps} RL step{'s' * (steps > 1)} after the warm start, {metric} {change}.",
            )


def _other_sets(results: Record, baseline: Record | None) -> Iterator[_Finding]:
    for name, own in results.get("val_sets", {}).items():
        if baseline and (gaps := own.get("differences", {}).get("baseline")) and f"reward/{NO_REWARD}" not in own:
            for level, metric, change in _changes(own, baseline["val_sets"][name], gaps):
                is_news = level != "warning" and not own.get("training_rows")
                yield "val_set", level if is_news else "info", f"On {name}, {metric} {change}."


def _changes(results: Record, before: Record, gaps: Record, when: str = "") -> Iterator[tuple[str, str, str]]:
    """The level, the metric, and how it changed. Reward can rise on partial credit while accuracy stands still."""
    metrics = ["reward"] + ["accuracy"] * (gaps.get("accuracy", gaps["reward"]) != gaps["reward"])
    for metric in gaps.keys() & {results["judged_by"]} if "judged_by" in results else metrics:
        gap, change = gaps[metric], f"from {before[metric]:.3f} to {results[metric]:.3f}{when}"
        if _is_above(gap):
            yield "good", metric, f"rose {change}, which is more than noise {_evidence(gap)}"
        elif gap["p_value"] < SIGNIFICANCE:
            yield "bad", metric, f"fell {change}, which is more than noise {_evidence(gap)}"
        else:
            yield "warning", metric, f"went {change}, which is within noise {_evidence(gap)}"


def _seeing(results: Record) -> Iterator[_Finding]:
    """Where answers are labels and more of them are right: did it learn to tell images apart, or only what to say?"""
    control = results.get("relabelled_baseline")
    if not control or not _is_above(control["gain"]):
        return
    gain, gaps = control["gain"]["mean"], results["differences"]
    beyond, unbiased = gaps["relabelled_baseline"]["accuracy"], gaps["frequency_matched_baseline"]["accuracy"]

    def share(gap: Record) -> str:
        return f"{min(max(1 - gap['mean'] / gain, 0), 1):.0%} of the gain in accuracy"

    rival = f"the baseline's own answers, relabelled, which score {control['accuracy']:.3f}"
    if not _is_above(beyond):
        text = f"The gain may be only a change in which labels are said, or how: it does not clearly beat {rival}"
        yield "relabelled_baseline", "warning", f"{text} and explain {share(beyond)} {_evidence(beyond)}."
        return
    yield "relabelled_baseline", "good", f"It beats {rival} {_evidence(beyond)}."
    shifted = f"the baseline, made to say each label as often as this model does, would get {share(unbiased)}"
    blind = gaps.get("gain_from_images", {}).get("reward")
    if (silent := control["unlabelled"]["share"]) > 0.5:
        text = f"The gain may be only the form of an answer: {silent:.0%} of the baseline's replies name no label"
        yield "seeing", "warning", f"{text}, so what it saw is not known."
    elif not _is_above(unbiased):
        text = f"The gain may be only a shift in label frequencies: {shifted}"
        yield "seeing", "warning", f"{text} {_evidence(unbiased)}."
    elif not blind or _is_above(blind):
        yield "seeing", "good", f"It tells the labels apart better: {shifted}, and no more {_evidence(unbiased)}."


def _images(results: Record, seeing: Sequence[_Finding]) -> Iterator[_Finding]:
    gaps = {name: metrics["reward"] for name, metrics in results.get("differences", {}).items() if "reward" in metrics}
    if not (gap := gaps.get("shuffled_images")):
        return
    gained = "baseline" in gaps and _is_above(gaps["baseline"])
    subject = "gain" if gained else "score"
    score = f"with other rows' images the reward is {results['shuffled_images']['reward']:.3f}"
    facts = f"{score}, against {results['reward']:.3f} with its own"
    levels = {check: level for check, level, _ in seeing}
    # Reading the image is no credit to training unless the baseline read it less well.
    unexplained = "relabelled_baseline" not in results or set(levels.values()) == {"good"}
    if _is_above(gap):
        text = f"The model reads the image: {facts} {_evidence(gap)}."
        if gained and levels.get("seeing") != "good" and not (unexplained and "gain_from_images" in gaps):
            text += " That does not show that it sees more than the baseline did."
        yield "images", "good" if unexplained or not gained else "info", text
    elif gap["mean"] > 0:
        doubt = f"The {subject} may not depend on the image: {facts}, which is within noise {_evidence(gap)}."
        yield "images", "warning", doubt
    else:
        yield "images", "bad", f"The {subject} does not depend on the image: {facts}."
    if gained and _is_above(gap) and (own := gaps.get("gain_from_images")):
        parts = f"{own['mean']:+.3f} of the gain of {gaps['baseline']['mean']:+.3f} goes when the images are shuffled"
        if _is_above(own) and unexplained:
            yield "gain_from_images", "good", f"Training made more use of the image: {parts} {_evidence(own)}."
        elif not _is_above(own):
            doubt = f"The gain may not depend on the image, which the baseline read too: {parts} {_evidence(own)}."
            yield "gain_from_images", "warning", doubt


def _frames(results: Record) -> Iterator[_Finding]:
    gaps = results.get("differences", {})
    if not (gap := gaps.get("shuffled_frames", {}).get("reward")):
        return
    facts = (
        f"with each clip's frames shuffled the reward is {results['shuffled_frames']['reward']:.3f} {_evidence(gap)}"
    )
    if left := gaps.get("gain_without_order", {}).get("reward"):
        facts += f", which is {left['mean']:+.3f} beside the baseline's"
    if _is_above(gap):
        yield "frames", "good", f"The model reads the order of the frames: {facts}."
    else:
        yield "frames", "warning", f"The score may not depend on the order of the frames: {facts}."


def _constant_answer(results: Record) -> Iterator[_Finding]:
    if not (gap := results.get("differences", {}).get("constant_answer", {}).get("reward")):
        return
    control = results["constant_answer"]
    rival = f"always answering {quoted(control['reply'])}, which scores {control['reward']:.3f}"
    if _is_above(gap):
        yield "constant_answer", "good", f"It beats {rival} {_evidence(gap)}."
    elif gap["mean"] > 0:
        yield "constant_answer", "warning", f"It is within noise of {rival} {_evidence(gap)}."
    else:
        yield "constant_answer", "bad", f"It does no better than {rival}."


def _regressions(results: Record) -> Iterator[_Finding]:
    found = results.get("regressions", [])
    for one in found[:REGRESSIONS_SHOWN]:
        check, before, after = one["check"], one["before"], one["after"]
        if check == "truncated":
            text = f"More replies are cut off, {after:.0%} against the baseline's {before:.0%}"
        elif check == "length":
            text = f"Replies grew longer, from {before:.1f} to {after:.1f} tokens"
        elif check == "format":
            text = f"Fewer replies are in a format that can be read: from {before:.0%} to {after:.0%}"
        else:
            where = f"the {check} {quoted(one['name'])}, one of {one['of']},"
            text = f"{'Accuracy' if check == 'label' else 'Reward'} on {where} fell from {before:.3f} to {after:.3f}"
        yield check, "warning", f"{text} {_evidence(one)}."
    if more := len(found[REGRESSIONS_SHOWN:]):
        yield "category", "warning", f"{more} more got worse: eval.json lists them under regressions."


def _faults(results: Record) -> Iterator[_Finding]:
    episodes, commonest = results.get("episodes", 0), results.get("commonest_reply")
    beats_it = results.get("differences", {}).get("constant_answer", {}).get("reward")
    if commonest and commonest["share"] >= COLLAPSE_SHARE and episodes > 4 and not (beats_it and _is_above(beats_it)):
        yield "collapse", "warning", f"{commonest['share']:.0%} of the replies are {quoted(commonest['reply'])}."
    has_risen = any(one["check"] == "truncated" for one in results.get("regressions", []))
    if results.get("truncated", 0) > episodes / 2 and not has_risen:
        cut = f"{results['truncated']} of {episodes} episodes were cut off by a limit, such as sampling.max_new_tokens."
        yield "truncated", "warning", cut
    if results.get("failed"):
        yield "failed", "warning", f"{results['failed']} of {episodes} episodes failed, and are in none of the metrics."


def _is_above(gap: Record) -> bool:
    return gap["mean"] > 0 and gap["p_value"] < SIGNIFICANCE


def _evidence(gap: Record) -> str:
    if not gap["interval"]:
        return "(on one row)" if gap["rows"] == 1 else "(on rows that all share their images)"
    chance = "p < 0.001" if gap["p_value"] < 0.001 else f"p = {gap['p_value']:.3f}"
    interval = "95% interval {:+.3f} to {:+.3f}".format(*gap["interval"])
    low, high = gap["interval"]
    if (low > 0 or high < 0) and gap["p_value"] >= SIGNIFICANCE:
        chance = f"but too few rows differ to trust it: {chance}"
    rows = f"{gap['rows']} rows" + (f" in {gap['clusters']} groups by image" if "clusters" in gap else "")
    return f"(a difference of {gap['mean']:+.3f} on {rows}, {interval}, {chance})"
