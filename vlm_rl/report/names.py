"""Short names for the runs and the settings of a comparison."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

Differences = Mapping[str, Mapping[int, str]]  # each key's value, by the run's index

NAME_LENGTH = 60


def shortest_endings(texts: Iterable[str], separator: str = "/") -> dict[str, str]:
    """Map each path or dotted key to the fewest of its last parts that no other one ends with."""
    parts = {text: tuple(text.split(separator)) for text in texts}
    counts = Counter(own[start:] for own in parts.values() for start in range(len(own)))

    def ending(own: tuple[str, ...]) -> tuple[str, ...]:
        return next(
            (own[start:] for start in reversed(range(len(own))) if own[start] and counts[own[start:]] == 1), own
        )

    return {text: separator.join(ending(own)) for text, own in parts.items()}


def described(place: int, keys: Sequence[str], differences: Differences) -> str:
    """Return a run's values of `keys`, shortened if needed, or nothing if they are too long for a name."""
    values = {key: differences[key][place] for key in keys if place in differences[key]}
    names = {key: key.removesuffix(".name") for key in values}
    text = ", ".join(f"{names[key]}={value}" for key, value in values.items())
    if len(text) > NAME_LENGTH:
        endings = shortest_endings(names.values(), ".")
        paths = {key: shortest_endings(differences[key].values())[value] for key, value in values.items()}
        text = ", ".join(f"{endings[names[key]]}={path}" for key, path in paths.items())
    return text if len(text) <= NAME_LENGTH else ""


def with_method(name: str, place: int, differences: Differences) -> str:
    """Return a run's name, and how it was trained if the runs differ in that."""
    method = differences.get("algorithm.name", {}).get(place)
    return f"{name} ({method})" if method else name
