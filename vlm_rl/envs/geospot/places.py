"""Places, and distances between them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

EARTH_RADIUS_KM = 6371.0
FARTHEST_KM = math.pi * EARTH_RADIUS_KM
NAME_FIELDS = ("country", "region", "city")
FIELDS = (*NAME_FIELDS, "coordinates")

Position = tuple[float, float]  # latitude and longitude, in degrees

# ISO 3166 gives these a country code of their own.
_TERRITORIES = {
    "AU": "CC CX HM NF",
    "CN": "HK MO",
    "DK": "FO GL",
    "FI": "AX",
    "FR": "BL GF GP MF MQ NC PF PM RE TF WF YT",
    "GB": "AI BM FK GG GI GS IM IO JE KY MS PN SH TC VG",
    "NL": "AW BQ CW SX",
    "NO": "BV SJ",
    "NZ": "CK NU TK",
    "US": "AS GU MP PR UM VI",
}


@dataclass(slots=True, eq=False)
class Place:
    kind: str  # one of NAME_FIELDS, or "area": a county or the like, between a region and a city
    name: str
    key: str
    position: Position | None = None
    country: Place | None = field(default=None, repr=False)
    region: Place | None = field(default=None, repr=False)
    population: int = 0  # of a city, or of a region's or country's cities; 0 for towns under 15,000
    code: str = ""  # a country's ISO 3166 alpha-2 code

    def fame(self, key: str) -> float:
        """How likely a writer of `key` is to mean this place. Its other names count for less than its own."""
        return (self.population + 1) * (1.0 if key == self.key else 0.1)


def is_territory_of(territory: Place, state: Place) -> bool:
    return territory.code in _TERRITORIES.get(state.code, "").split()


def distance_km(a: Position, b: Position) -> float:
    """The haversine distance."""
    lat_a, lon_a, lat_b, lon_b = map(math.radians, (*a, *b))
    h = math.sin((lat_b - lat_a) / 2) ** 2 + math.cos(lat_a) * math.cos(lat_b) * math.sin((lon_b - lon_a) / 2) ** 2
    return 2 * EARTH_RADIUS_KM * math.asin(math.sqrt(min(h, 1.0)))
