import json
import random
from functools import cache

import pytest

from tests.envs.helpers import build_env, make_task, play
from vlm_rl.envs.extract import ExtractEnv
from vlm_rl.envs.extract.values import Number, are_same
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import text_of

RECEIPT = {"company": "Café Zürich", "date": "25/03/2018", "total": "12.00"}
F1 = {"f1": {"_target_": "vlm_rl.envs.extract.rewards.f1"}}
default_env = cache(lambda: build_env("extract"))


def scored(truth, reply):
    return play(default_env(), make_task(truth), reply if isinstance(reply, str) else json.dumps(reply))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("MR. D.I.Y.  (M)", "mr.d.i.y. (m)"),
        ("Cafe\u0301", "CAFÉ"),
        ("RM 1,234.50", Number("1234.5")),
        ("1.234,50 €", "EUR 1 234,5"),
        ("1,23,456.00", "123456"),
        ("12,50", "12.5"),
        ("-$5", "$-5.00"),
        ("$1,234", "1,234"),
        ("0.125", ".1250"),
        (Number("12.500"), "12.5"),
        ("6%", "6.0 %"),
        ("25/03/2018", "2018-03-25"),
        ("03/25/2018", "March 25th, 2018"),
        ("5 Sept 2018", "2018年9月5日"),
        ("05/03/2018", "5-3-2018"),
        ("05 MAR 18", "5-Mar-18"),
    ],
)
def test_values_that_are_the_same(first, second):
    assert are_same(first, second) and are_same(second, first)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("05/03/2018", "2018-03-05"),
        ("05/03/2018", "03/05/2018"),
        ("25/03/18", "2018-03-25"),
        ("1,234", "1.234"),
        ("1,234", "1234"),
        ("1,234", Number("1.234")),
        ("1.234.56", "1234.56"),
        ("007", Number("7")),
        ("-5", "5"),
        ("$5", "€5"),
        ("5%", "5"),
        ("5 kg", "5"),
        ("TOP 10", "10"),
        ("12345678901234567890123456789012", Number("12345678901234567890123456789013")),
        ("12.00 or 13.00", "12.00"),
        ("12.00 13.00", "12.00"),
        ("25/03/2018 26/03/2018", "25/03/2018"),
    ],
)
def test_values_that_differ_or_are_ambiguous(first, second):
    assert not are_same(first, second) and not are_same(second, first)


def test_the_reward_is_the_f1_and_each_field_is_logged():
    result = scored(RECEIPT, {"Company": "café zürich", "date": "2018-03-25", "total": "13.00", "tax": "1"})
    assert result.reward == result.info["f1"] == pytest.approx(2 * 2 / (4 + 3))
    logged = {key: value for key, value in result.info.items() if "accuracy" in key}
    assert logged == {"accuracy": 0, "company_accuracy": 1, "date_accuracy": 1, "total_accuracy": 0}
    assert scored(RECEIPT, RECEIPT).info["accuracy"] == 1


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ('Here is {it}:\n```json\n{"id": "007", "total": 12.50}\n```', 1),
        ('<think>{"id": 1}</think><answer>{"id": "007", "total": "12.5"}</answer>', 1),
        ("{'id': '007', 'total': 12.50,}", 1),
        ("{id: 007, total: 12.500}", 1),
        ('[{"id": "007", "total": "12.50', 1),
        ('{"id": 7, "total": 12.5,}', 0.5),
        ('{"id": "007", "total": 12.50 or 13.50}', 0.5),
        ("{“id”: “007”, “total”: “1”, “total”: “12.50”}", 0.4),
        ('<think>{"id": "007", "total": "12.50"}', 0),
        ("007, 12.50", 0),
    ],
)
def test_how_a_reply_is_read(reply, reward):
    assert scored({"id": "007", "total": "12.50"}, reply).reward == pytest.approx(reward)


@pytest.mark.parametrize("piece", ["{", "[", '"', '"a":', "(", "'", "\\", "9", "1e9", "/*"])
@pytest.mark.parametrize("length", [3000, 100_000])
def test_a_runaway_reply_earns_nothing(piece, length):
    assert scored(RECEIPT, '{"total":' + piece * (length // len(piece))).reward == 0


def test_list_items_match_one_to_one_in_any_order():
    tea, bun = {"name": "tea", "price": "2"}, {"name": "bun", "price": "3"}
    truth = {"shop": {"city": "Ipoh"}, "items": [tea, bun]}
    assert scored(truth, truth | {"items": [bun, tea]}).reward == 1
    assert scored(truth, truth | {"items": [tea, tea]}).reward == pytest.approx(0.6)
    info = scored(truth, truth | {"items": [tea | {"price": "3"}, bun | {"price": "2"}]}).info
    assert (info["f1"], info["shop.city_accuracy"], info["items_accuracy"]) == (pytest.approx(0.6), 1, 0)
    assert scored({"items": tea}, {"items": [tea]}).reward == scored({"items": [tea]}, {"items": tea}).reward == 1


def test_an_empty_field_is_an_absent_one():
    truth = {"total": "5", "tax": None, "note": ""}
    assert scored(truth, {"total": 5}).reward == scored(truth, {"total": 5, "tax": "", "note": []}).reward == 1
    assert scored(truth, {"tax": None, "note": None}).reward == 0
    invented = scored(truth, {"total": 5, "tax": 0})
    assert (invented.reward, invented.info["tax_accuracy"]) == (pytest.approx(2 / 3), 0)
    assert (scored({"tax": None}, {}).reward, scored({"tax": None}, "No.").reward) == (1, 0)


@pytest.mark.parametrize("seed", range(4))
def test_extra_fields_repeated_keys_more_objects_and_guesses_never_raise_a_reward(seed):
    rng = random.Random(seed)
    values = ["12.00", "13.00", "12.50", "7", "25/03/2018", "26/03/2018", "ABC Trading Sdn Bhd", "ABD Trading Sdn Bhd"]

    def written(pairs, end):
        return "{" + ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pairs) + end

    for _ in range(25):
        truth = {key: rng.choice(values) for key in "abc"}
        pairs = [(key, rng.choice([right, rng.choice(values)])) for key, right in truth.items()]
        rng.shuffle(pairs)
        (key, value), *rest = pairs
        guess, end = rng.choice([truth[key], rng.choice(values), None]), rng.choice(["}", ",}"])  # or broken JSON
        both = rng.sample([value, guess or "0"], 2)
        honest, other = written(pairs, end), written([(key, guess), *rest], end)
        before = scored(truth, honest).info
        for reply in (
            written([*pairs, ("extra", guess)], end),
            written([*pairs, (rng.choice([key, key.upper()]), guess)], end),
            written([(key, guess), *pairs], end),
            written([(key, both), *rest], end),
            written([(key, rng.choice([" or ", " | ", "; ", ", ", "/"]).join(both)), *rest], end),
            f"{honest}\n{other}",
            f"[{other}, {honest}]",
            f"<answer>{honest}</answer><answer>{other}</answer>",
        ):
            after = scored(truth, reply).info
            assert all(after[part] <= before[part] for part in ("reward/f1", "reward/similarity", "accuracy")), reply


def test_partial_credit_is_paid_in_training_only():
    env, reply = build_env("extract", "env.rewards.similarity.weight=1"), '{"total": "12.80", "shop": "Maple"}'
    truth = {"total": "12.00", "shop": "Maple"}
    assert play(env, make_task(truth), reply).reward == pytest.approx(0.5 + 0.9)
    assert play(env, make_task(truth, evaluation=True), reply).reward == 0.5


def test_a_demonstration_keeps_the_order_and_spelling_of_the_truth():
    truth = '{"z": "Zürich", "a": [12.50, {"id": "007"}], "tax": null, "paid": true}'
    task = make_task(f'{{"gt_parse": {truth}, "meta": 1}}')
    assert default_env().demonstrate(task) == [truth] and play(default_env(), task, truth).reward == 1


@pytest.mark.parametrize("truth", ["12.00", "[{}]", None, '{"a": 1', '{"a": 1, "A": 2}', '{"a":' * 50 + "1" + "}" * 50])
def test_a_truth_that_is_no_json_object_is_a_bad_row(truth):
    with pytest.raises(BadRow, match=r"give one JSON object|rename one|flatten it"):
        default_env().check(make_task(truth).row)


def test_fields_are_asked_for_and_only_they_are_scored():
    env, task = ExtractEnv(F1, "Use JSON.", ["total", "tax"]), make_task(RECEIPT)
    assert text_of(env.reset(task)[1]).endswith("Use JSON. Use these keys: total, tax.")
    assert env.demonstrate(task) == ['{"total": "12.00", "tax": null}']
    assert play(env, task, '{"total": 12}').reward == 1
    with pytest.raises(UserError, match=r"\['tax'\], which no training row has"):
        env.prepare(lambda: [RECEIPT], evaluation=False)
    with pytest.raises(UserError, match=r"env\.fields=\["):
        ExtractEnv(F1, "Give {fields}.")


def test_a_prompt_that_does_not_name_the_keys_gets_one_warning(caplog):
    env = ExtractEnv(F1)
    env.check(make_task({"shop_name": "x"}, text="Give the shop name.").row)
    assert not caplog.records
    for _ in range(2):
        env.check(make_task(RECEIPT).row)
    assert caplog.text.count("env.fields") == 1


def test_only_the_most_common_fields_are_logged():
    env, truths = ExtractEnv(F1), [{f"key{row}": "x", "total": "1"} for row in range(50)]
    env.prepare(lambda: truths, evaluation=False)
    logged = {key for truth in truths for key in play(env, make_task(truth), "{}").info if key.endswith("_accuracy")}
    assert len(logged) == 20 and "total_accuracy" in logged
