import json
import math
import random

import pytest
import reverse_geocoder
import yaml
from PIL import Image

from vlm_rl.envs.geospot import GeoSpotEnv
from vlm_rl.envs.geospot.drawn import draw
from vlm_rl.envs.geospot.gazetteer import _load_tables, gazetteer
from vlm_rl.envs.geospot.places import distance_km
from vlm_rl.envs.geospot.reward import LAST_STAGE, stage_goal
from vlm_rl.errors import BadRow, UserError
from vlm_rl.types import Episode, Group, Message, Prompt, Reply, Row, Stage, Task, Turn
from vlm_rl.utils.paths import shipped_folder

LYON = {"country": "FR", "region": "Rhone-Alpes", "city": "Lyon", "lat": 45.75, "lon": 4.85}
COUNTRY_STAGE = {"weights": {"country": 1.0, "city": 0.0}, "tolerance_km": 500}
PHOTO = Image.new("RGB", (8, 8))
KM_PER_DEGREE = 6371 * math.pi / 180


def task(truth=LYON, params=None, evaluation=False, content=(PHOTO, "Where is this?")):
    return Task(Row(0, (Message("user", content),), truth), "geospot", Stage(params=params or {}), 0, evaluation)


def play(reply, *args, env=None, **kwargs):
    env = env or GeoSpotEnv()
    return env.step(env.reset(task(*args, **kwargs))[0], Reply(reply))


def shipped(name):
    return yaml.safe_load((shipped_folder("conf") / f"{name}.yaml").read_text())


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("", 0.0),
        ("France", 0.3),
        ("Lyon", 0.2),
        ("Lyon, France", 0.5),
        ("Lyon, Auvergne-Rhône-Alpes, France", 0.7),
        ("45.75, 4.85", 0.3),
        ("45.85, 4.85", 0.3 * math.exp(-0.1 * KM_PER_DEGREE / 25)),
        ("Lyon, Rhône-Alpes, France (45.75, 4.85)", 1.0),
        ("Lyon or Villeurbanne, France", 0.3),
    ],
)
def test_each_field_earns_its_weight_for_what_the_reply_names(reply, reward):
    assert play(reply).reward == play(reply, json.dumps(LYON)).reward == pytest.approx(reward)


@pytest.mark.parametrize(
    ("country", "label", "name", "reward"),
    [
        ("RU", "Moskovskaya", "Moscow Oblast", 1),
        ("RU", "Moskovskaya", "Moscow", 0.6),
        ("EG", "Muhafazat al Qahirah", "Cairo Governorate", 1),
        ("ES", "Basque Country", "País Vasco", 1),
        ("FR", "Bourgogne", "Burgundy", 1),
    ],
)
def test_osv5m_regions_go_by_their_usual_names(country, label, name, reward):
    reply, truth = f"Country: {country}\nRegion: {name}", {"country": country, "region": label}
    assert play(reply, truth, env=GeoSpotEnv(near_miss=0)).reward == pytest.approx(reward)


def test_a_wrong_name_earns_by_its_distance():
    km = distance_km(gazetteer().named("villeurbanne")[0].position, (45.75, 4.85))
    assert 1 < km < 5
    assert play("Villeurbanne", env=GeoSpotEnv(near_miss=0.4)).reward == pytest.approx(0.2 * 0.4 * math.exp(-km / 25))
    assert play("Villeurbanne", env=GeoSpotEnv(near_miss=0)).reward == 0
    swiss, polish, chilean = (play(name, params=COUNTRY_STAGE).reward for name in ("Switzerland", "Poland", "Chile"))
    assert 0.5 > swiss > 0.35 > polish > 0.01 > chilean


def test_a_namesake_is_wrong_only_when_the_reply_says_it_means_that_one():
    texan = {"country": "United States", "region": "Texas", "city": "Paris"}
    accuracy = [play(reply, texan).info["city_accuracy"] for reply in ("Paris", "Paris, TX", "Paris, France")]
    assert accuracy == [1, 1, 0]


@pytest.mark.parametrize(
    ("truth", "reply"),
    [
        ({"country": "CN", "region": "Henan Sheng"}, "Henan Province, China"),
        ({"country": "SE", "region": "Gaevleborg"}, "Gävleborg, Sverige"),
        ({"country": "Ukraine", "city": "Kiev"}, "Київ, Україна"),
        ({"country": "BE", "city": "Brugge"}, "Bruges, Belgium"),
        ({"country": "NA", "region": None, "city": "", "lat": math.nan, "lon": None}, "Namibia"),
        ({"country": "FR", "city": "Trifouillis-les-Oies"}, "It is in trifouillis les oies, France."),
        ({"country": "Gondorr", "city": "Minas Tirith"}, "Country: GONDORR\nCity: Minas Tírith"),
        ({"lat": 0, "lon": 0}, "Coordinates: 0, 0"),
    ],
)
def test_weights_are_shared_among_the_labels_that_a_row_has(truth, reply):
    transition = play(reply, truth)
    assert transition.reward == transition.info["accuracy"] == 1
    assert ("region_accuracy" in transition.info) == bool(truth.get("region"))


@pytest.mark.parametrize("reply", ["City: Xyzzyton or Plughville", "City: Plughville, Xyzzyton", "Xyzzyton, Lyon"])
def test_a_label_unknown_to_the_gazetteer_earns_nothing_in_a_list(reply):
    assert play(reply, {"city": "Xyzzyton"}).reward == 0


def test_training_follows_the_stage_and_evaluation_does_not():
    training = play("France", params=COUNTRY_STAGE)
    assert (training.reward, training.info["full_reward"]) == (1, pytest.approx(0.3))
    assert play("France", params=COUNTRY_STAGE, evaluation=True).reward == pytest.approx(0.3)


def test_a_row_without_the_stages_labels_is_asked_for_everything():
    only_position = {"lat": 45.75, "lon": 4.85}
    assert "Coordinates:" in GeoSpotEnv().reset(task(only_position, COUNTRY_STAGE))[1][0].content[1]
    assert play("46.75, 4.85", only_position, COUNTRY_STAGE).reward == pytest.approx(math.exp(-KM_PER_DEGREE / 500))


def test_prompts():
    def content(prompt, params=None):
        return GeoSpotEnv(prompt=prompt).reset(task(params=params))[1][0].content

    assert content(None, COUNTRY_STAGE)[1].endswith("form:\nCountry: <name>")
    assert content('Name the {fields} as {"a": 1}') == (
        PHOTO,
        'Name the city, region, country and coordinates as {"a": 1}',
    )
    assert content("row") == (PHOTO, "Where is this?")


def test_the_shipped_config_takes_a_format_term_and_a_users_part(tmp_path):
    (tmp_path / "mine.py").write_text("def brief(reply, task):\n    return len(reply.text) < 20\n")
    config = shipped("env/geospot")
    del config["_target_"]
    assert play("Country: France", env=GeoSpotEnv(**config)).reward == pytest.approx(0.3)
    config["rewards"]["format"]["weight"] = 0.1
    config["rewards"]["brief"] = {"_target_": f"{tmp_path}/mine.py:brief", "weight": 2}
    env = GeoSpotEnv(**config | {"near_miss": 0})
    training = play("Country: France", env=env)
    assert (training.reward, training.info["full_reward"]) == pytest.approx((2.325, 0.3))
    assert play("Country: France", env=env, evaluation=True).reward == pytest.approx(2.3)
    assert play("Villeurbanne", env=env).reward == 2


@pytest.mark.parametrize("name", ["geospot", "geospot_laptop"])
def test_the_demonstration_scores_1_at_every_stage(name):
    stages = [stage["params"] for stage in shipped(f"curriculum/{name}")["stages"]]
    assert len(stages) == 5 and stage_goal(stages[-1]) == LAST_STAGE
    replies = [GeoSpotEnv().demonstrate(task(params=params))[0] for params in stages]
    assert replies[0] == "Country: France"
    assert [play(reply, params=params).reward for reply, params in zip(replies, stages, strict=True)] == [1] * 5


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (None, "ground_truth"),
        ("France", "not JSON"),
        ({"country": " ", "lat": None}, "no label"),
        ({"lat": 95, "lon": 4}, "swapped"),
        ({"lat": 45, "lon": math.inf}, "outside"),
        ({"lat": "north", "lon": 4}, "decimal degrees"),
        ({"country": "FR", "lat": 45}, "both or neither"),
    ],
)
def test_bad_labels_are_refused(truth, message):
    with pytest.raises(BadRow, match=message):
        GeoSpotEnv().check(task(truth).row)


def test_a_row_needs_an_image():
    with pytest.raises(BadRow, match="no image"):
        GeoSpotEnv().check(task(content=("Where?",)).row)


@pytest.mark.parametrize(
    "params", [{"weights": {"town": 1}}, {"weights": {"city": 0}}, {"tolerance_km": 0}, {"tolerance": 5}]
)
def test_bad_stages_are_refused(params):
    with pytest.raises(UserError, match=r"curriculum\.stages"):
        GeoSpotEnv().reset(task(params=params))


@pytest.mark.parametrize("options", [{"near_miss": 2}, {"near_miss": "a"}, {"prompt": 3}])
def test_bad_options_are_refused(options):
    with pytest.raises(UserError, match=f"env.{next(iter(options))}"):
        GeoSpotEnv(**options)


def test_distances_and_geoscore():
    info = play("46.75, 4.85").info
    assert info["distance_km"] == pytest.approx(KM_PER_DEGREE)
    assert info["geoscore"] == pytest.approx(5000 * math.exp(-KM_PER_DEGREE / 1492.7))
    assert (info["_guess_position"], info["_truth_position"]) == ([46.75, 4.85], [45.75, 4.85])
    assert json.loads(json.dumps(info)) == info
    assert play("Lyon").info["distance_km"] < 2


def test_silence_is_no_better_than_the_worst_guess():
    silent, antipode = play("I cannot tell.").info, play("-45.75, -175.15").info
    assert silent["parsed"] == 0 and antipode["parsed"] == 1
    assert silent["distance_km"] >= antipode["distance_km"] and silent["geoscore"] <= antipode["geoscore"]


def test_official_metrics_count_every_episode_with_coordinates():
    plays = [(LYON, reply) for reply in ("45.75, 4.85", "45.19, 5.72", "48.86, 2.35", "52.52, 13.4", "")]
    groups = [
        Group(task(truth), Prompt(), [Episode([Turn(Prompt(), Reply(reply), (), 0.0, play(reply, truth).info)])])
        for truth, reply in [*plays, ({"country": "FR"}, "France")]
    ]
    assert GeoSpotEnv().summarize(groups) == {
        "within_1km": 0.2,
        "within_25km": 0.2,
        "within_200km": 0.4,
        "within_750km": 0.6,
        "within_2500km": 0.8,
        "geocoded_country_accuracy": 0.6,
        "geocoded_region_accuracy": 0.4,
        "geocoded_area_accuracy": 0.2,
        "geocoded_city_accuracy": 0.2,
    }


def test_addresses_equal_reverse_geocoders():
    rng = random.Random(0)
    positions = [(rng.uniform(-60, 75), rng.uniform(-180, 180)) for _ in range(500)]
    expected = reverse_geocoder.search(positions, mode=1, verbose=False)
    assert [*map(gazetteer().address, positions)] == [(e["cc"], e["admin1"], e["admin2"], e["name"]) for e in expected]


def test_a_broken_cache_is_rebuilt_once_and_an_unwritable_one_is_done_without(tmp_path, monkeypatch):
    builds = iter([{"build": 1}, {"build": 2}])
    monkeypatch.setattr("vlm_rl.envs.geospot.sources.build_tables", lambda: next(builds))
    path = tmp_path / "gazetteer.json"
    path.write_text('{"cut')
    assert _load_tables(path) == _load_tables(path) == {"build": 1}
    assert _load_tables(path / "under-a-file.json") == {"build": 2}


def test_drawn_scenes_repeat_exactly_and_validation_is_held_out():
    train, val = list(draw("train", 12)), list(draw("val", 120))
    assert train[:3] == list(draw("train", 3))
    assert [record["extra_info"]["category"] for record in train[:3]] == ["easy", "medium", "hard"]
    assert all(record["extra_info"]["synthetic"] and record["images"][0].size == (512, 512) for record in train)
    seen = {record["reward_model"]["ground_truth"] for record in draw("train", 120)}
    assert not seen & {record["reward_model"]["ground_truth"] for record in val}
    assert len({record["extra_info"]["country"] for record in val[:48]}) == 48
    with pytest.raises(UserError, match="train and val"):
        next(draw("test", 1))


def test_reading_a_drawn_scenes_signs_earns_all_three_names():
    for record in draw("val", 24):
        truth = json.loads(record["reward_model"]["ground_truth"])
        assert play("{city}, {region}, {country}".format(**truth), truth).reward == pytest.approx(0.7)


def test_every_country_is_right_by_its_name_and_by_its_code():
    def is_right(reply, country):
        return play(reply, {"country": country.code}).reward == 1

    countries = gazetteer().countries()
    assert len(countries) == 250
    assert [c.name for c in countries if not (is_right(c.name, c) and is_right(f"Country: {c.code}", c))] == []
