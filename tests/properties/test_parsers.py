import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep import cells
from tests.properties.parsers import PIECES, check
from tests.properties.seeded import seeded
from vlm_rl.errors import BadRow


@pytest.mark.parametrize("name", PIECES)
@seeded(150)
@given(data=st.data())
def test_any_text_gives_a_finite_result_in_range(name, data):
    check(
        name, "".join(data.draw(st.lists(st.sampled_from(PIECES[name]) | st.text(max_size=4), min_size=1, max_size=30)))
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("caption", r"\boxed{\boxed{\boxed{Answer:\text{two dogs"),
        ("vqa", "[" * 100_000),
        ("geospot", '{"lat":' * 2000),
        ("geospot", '{"lon": 0, "lat": ' + "9" * 400 + "}"),
    ],
    ids=["rounding past 1", "nested list", "nested object", "huge latitude"],
)
def test_inputs_that_once_failed(name, text):
    check(name, text)


def test_a_very_long_cell_is_refused_without_matching_it(monkeypatch):
    monkeypatch.setattr(cells, "_DEGREES", None)
    with pytest.raises(BadRow, match="not in degrees"):
        cells.position("45.1" + " " * 8000 + "'", "4")
