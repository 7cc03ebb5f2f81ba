"""GeoSpot's own charts: guesses on a world map, and accuracy by distance."""

import json
import re
from functools import cache
from itertools import pairwise

from countryinfo import all_countries

from vlm_rl.report.episodes import read_column, read_groups
from vlm_rl.report.results import sides_of
from vlm_rl.report.runs import Run
from vlm_rl.report.sizes import clip, spread
from vlm_rl.tracking.episodes import step_file
from vlm_rl.tracking.files import Record

MOST_GUESSES = 300  # more lines than this hide the map


def geospot_of(run: Run) -> Record | None:
    """None unless some episode has a true position."""
    files = {name: (title, run.evaluation_file(name)) for name, title in run.titles.items() if name in run.results}
    if "model" not in files and run.metrics:
        step = run.metrics[-1]["step"]
        files["model"] = (f"Training step {step}", step_file(run.folder / "episodes", step))
    layers = []
    for role, (title, path) in files.items():
        indices = read_column(path, "index")
        groups = read_groups(path, "index", set(spread(sorted(set(indices)), MOST_GUESSES)), ["info", "reply"])
        rows = spread([row for own in groups.values() for row in own], MOST_GUESSES)
        if guesses := [guess for guess in map(_guess, rows) if guess]:
            layers.append({"role": role, "title": title, "guesses": guesses, "episodes": len(indices)})
    return {"layers": layers, "land": _land(), "within": _within(run)} if layers else None


def _guess(row: Record) -> Record | None:
    info = json.loads(row["info"])
    if not info.get("_truth_position"):
        return None
    return {
        "row": row["index"],
        "truth": info["_truth_position"],
        "guess": info.get("_guess_position"),
        "km": info.get("distance_km"),
        "reply": clip(" ".join(row["reply"].split()), 40),
    }


def _within(run: Run) -> list[Record]:
    """From the stored figures, which cover every evaluated row."""
    lines = []
    for side in sides_of(run):
        for env, figures in {"": side.results, **side.results.get("by_env", {})}.items():
            found = {
                int(km[1]): share for key, share in figures.items() if (km := re.fullmatch(r"within_(\d+)km", key))
            }
            if found:
                name = f"{side.title} ({env})" if env else side.title
                lines.append({"role": side.role, "name": name, "km": list(found), "share": list(found.values())})
    return lines


@cache
def _land() -> list[list[list[float]]]:
    """Countries' outer rings, as longitude and latitude."""
    shapes = {
        feature["id"]: feature["geometry"]
        for country in all_countries()
        for feature in country.geo_json().get("features", [])
    }
    rings = []
    for shape in shapes.values():
        for ring, *_ in [shape["coordinates"]] if shape["type"] == "Polygon" else shape["coordinates"]:
            # On a sphere, an anticlockwise ring encloses the rest of the world.
            clockwise = sum((b[0] - a[0]) * (b[1] + a[1]) for a, b in pairwise(ring)) > 0
            rings.append([[round(lon, 2), round(lat, 2)] for lon, lat in (ring if clockwise else reversed(ring))])
    return rings
