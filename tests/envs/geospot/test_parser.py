import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm_rl.envs.geospot.gazetteer import gazetteer
from vlm_rl.envs.geospot.parser import parse_reply


def named(reply):
    """What a reply was read as: "country code/region/city"."""
    names = parse_reply(reply).names
    first = {field: name.places[0] for field, name in names.items()}
    return "/".join((first[f].code or first[f].name) if f in first else "" for f in ("country", "region", "city"))


@pytest.mark.parametrize(
    "reply",
    [
        "Country: France\nRegion: Rhone-Alpes\nCity: Lyon",
        "country: france region: rhône-alpes city: lyon",
        "**Country:** France\n**Region:** Rhône-Alpes\n**City:** Lyon",
        "- **Country**: FR\r\n- **State/Province**: Rhone Alpes\r\n- **City**: Lyons",
        "1. Country - France\n2. Region - Rhone-Alpes\n3. City - Lyon",
        "### Country\nFrance\n\n### Region\nRhone-Alpes\n\n### City\nLyon",
        "| Field | Answer |\n|---|---|\n| Country | France |\n| Region | Rhone-Alpes |\n| City | Lyon |",
        "| Country | Region | City |\n|---|---|---|\n| France | Rhone-Alpes | Lyon |",
        '```json\n{"country": "FRA", "region": "Rh\\u00f4ne-Alpes", "city": "Lyon", "why": "Spain is drier"}\n```',
        '{"country_code": "fr", "region": "Rhone-Alpes", "city": "Lyon',
        "<country>Frankreich</country><region>Rhone-Alpes</region><city>里昂</city>",
        "Lyon, Rhône-Alpes, France",
        "Lyon, Rhône, Auvergne-Rhône-Alpes, France",
        "LYON, RHONE-ALPES, FRANCE",
        "lyon rhone-alpes france",
        "France > Rhone-Alpes > Lyon",
        "This photo was taken in Lyon, in the Rhône-Alpes region of France.",
        "Nice photo! The French signs and the Gothic church suggest Lyon (Rhone-Alpes, France), in Europe.",
        "<think>Spain or Italy? Milan?</think>Lyon, Rhone-Alpes, France",
        "It could be Milan, Italy, or Geneva.\nFinal answer: Lyon, Rhone-Alpes, France",
        "Milan, Italy comes to mind, but \\boxed{Lyon, Rhone-Alpes, France}",
        "Country: France. Spain has other signs.\nRegion: Rhone-Alpes\nCity: Lyon\nCoordinates: 45.",
        "Region: Rhone-Alpes\nCity: Lyon, France",
        "Not Milan, Italy. It is Lyon, Rhone-Alpes, France, rather than Spain or Portugal.",
    ],
)
def test_layouts_are_read_alike(reply):
    assert named(reply) == "FR/Rhone-Alpes/Lyon"


@pytest.mark.parametrize(
    ("code", "replies"),
    [
        ("US", ["U.S.", "u.s.a.", "USA", "the US", "United States of America", "America", "Estados Unidos", "usa"]),
        ("GB", ["UK", "U.K.", "Great Britain", "Country: England", "Britain.", "England or Scotland"]),
        ("DE", ["Deutschland", "DE", "DEU", "germany", "Allemagne", "Германия", "德国", "Germany's countryside"]),
        ("CI", ["Côte d’Ivoire", "Cote d'Ivoire", "Ivory Coast"]),
        ("TR", ["Turkey", "Türkiye", "taken in turkey", "Country: turkey", "Turkey is my guess"]),
        ("KR", ["South Korea", "Korea, Republic of", "대한민국", "Korea"]),
        ("NL", ["The Netherlands", "Holland", "Nederland"]),
        ("BA", ["Bosnia and Herzegovina", "Bosnia & Herzegovina"]),
        ("NA", ["NA", "Country: NA", "Namibia"]),
        ("IT", ["The photo was taken in Italy.", "IT IS IN ITALY", "Italia", "I'm not sure, but maybe Italy"]),
        ("ES", ["Not France but Spain", "It isn't in France; it's Spain.", "France is unlikely. Spain."]),
        ("HK", ["Hong Kong, China", "Country: Hong Kong"]),
        ("TW", ["Taiwan", "Republic of China"]),
        ("PG", ["Papua New Guinea"]),
    ],
)
def test_countries_in_their_usual_spellings(code, replies):
    assert {reply: named(reply).split("/")[0] for reply in replies} == dict.fromkeys(replies, code)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Nice photo",
        "Nice photo of a street. Reading the signs is hard.",
        "in",
        "Of",
        "No.",
        "Yes, it is.",
        "A turkey in a field, and a plate of china.",
        "Tell us more.",
        "I am an AI and cannot say.",
        "Country: unknown\nRegion: N/A\nCity: None",
        "Country: <name>\nRegion: <name>\nCity: <name>\nCoordinates: <latitude, longitude>",
        "Beach. Mountains, forest and a bridge in the North.",
        "Somewhere in South America.",
        "The signs are in Spanish.",
        "It is not France.",
        "This doesn't look like Paris, France.",
        "Neither France nor Spain.",
        "Anywhere but France",
        "Oxford Street",
        "<think>France",
    ],
)
def test_ordinary_words_and_places_ruled_out_name_nothing(reply):
    assert named(reply) == "//"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Georgia", "GE//"),
        ("Rustavi, Georgia", "GE//Rustavi"),
        ("Paris, France", "FR//Paris"),
        ("Atlanta, Georgia", "/Georgia/Atlanta"),
        ("Georgia, USA", "US/Georgia/"),
        ("Los Angeles, CA", "/California/Los Angeles"),
        ("Toronto, CA", "CA//Toronto"),
        ("Lebanon, Ohio", "/Ohio/Lebanon"),
        ("New Mexico", "/New Mexico/"),
        ("Singapore", "SG//Singapore"),
        ("Luxembourg", "LU//"),
        ("Luxembourg City, Luxembourg", "LU//Luxembourg"),
        ("Luxembourg, Luxembourg", "LU/Luxembourg/Luxembourg"),
        ("Mexico", "MX//"),
        ("Seattle, Washington", "/Washington/Seattle"),
        ("Washington State", "/Washington/"),
        ("Washington, D.C., USA", "US/Washington, D.C./Washington"),
        ("Berlin, Germany", "DE/Berlin/Berlin"),
        ("New York, NY", "/New York/New York City"),
        ("London, England", "GB/England/London"),
        ("Truro, Cornwall, England", "GB/England/Truro"),
        ("Granada, Spain", "ES//Granada"),
        ("Nice, France", "FR//Nice"),
        ("It was taken in Nice.", "//Nice"),
        ("Of, Turkey", "TR//Of"),
        ("Westminster, London, UK", "GB//London"),
        ("Munich (München), Bayern", "/Bavaria/Munich"),
        ("St. Louis, Missouri", "/Missouri/St. Louis"),
        ("Texas", "/Texas/"),
        ("Washington", "/Washington/"),
        ("Portland, OR", "/Oregon/Portland"),
        ("Perth, WA", "/Western Australia/Perth"),
        ("Malta", "MT//"),
        ("City: Berlin", "//Berlin"),
        ("Barcelona, Catalina, Spain", "ES//Barcelona"),
        ("Villeurbanne, near Lyon, France", "FR//Villeurbanne"),
        ("Annecy, France (south of Geneva, Switzerland)", "FR//Annecy"),
        ("France, near Lyon", "FR//Lyon"),
        ("Lyon, France (or nearby)", "FR//Lyon"),
        ("Lyon, France, in March", "FR//Lyon"),
    ],
)
def test_ambiguous_names_take_their_meaning_from_their_neighbours(reply, expected):
    assert named(reply) == expected


def test_a_neighbour_pins_a_name_to_one_of_its_bearers():
    def countries(reply):
        return {city.country.code for city in parse_reply(reply).names["city"].places}

    assert countries("Paris") >= {"FR", "US"}
    assert countries("Paris, Texas") == {"US"}
    assert countries("Paris, France") == {"FR"}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("France or Spain", "//"),
        ("France, Spain, Italy", "//"),
        ("france spain italy", "//"),
        ("France/Spain", "//"),
        ("FR, ES", "//"),
        ("Country: FR ES", "//"),
        ("Probably France. It could also be Spain.", "//"),
        ("1. Lyon, France\n2. Milan, Italy", "//"),
        ("France or Atlantis", "//"),
        ("Atlantis or France", "//"),
        ("France or", "//"),
        ("France or Madrid", "//"),
        ("Georgia or USA", "//"),
        ("Mexico, USA", "//"),
        ("England, France", "//"),
        ("Lyon, Madrid", "//"),
        ("Country: France or Spain", "//"),
        ("Country: France (maybe Spain)", "//"),
        ("Country: France\nCountry: Spain", "//"),
        ("Country:\n- France\n- Spain", "//"),
        ("Country: France\nAlternatively, Spain.", "//"),
        ("France, if not Spain", "//"),
        ("Country: France\nIf not, Spain.", "//"),
        ("Country: France\nSpain or Italy", "//"),
        ("Country: France\nAlso Spain and Italy", "//"),
        ("Country: France\nOther candidates: Spain, Italy", "//"),
        ("France, near Lyon, Paris, Marseille", "FR//"),
        ("Lyon, Milan, France", "FR//"),
        ("Answer: France\nSecond guess: Spain", "//"),
        ('{"country": ["France", "Spain"]}', "//"),
        ('[{"country": "France"}, {"country": "Spain"}]', "//"),
        ("Lyon or Marseille, France", "FR//"),
        ("Lyon, Nice, France", "FR//"),
        ("Lyon, France or Paris, France", "FR//"),
        ("Bologna, Modena, Italy", "IT//"),
        ("Florida, Texas, USA", "US//"),
        ("Country: France\nCity: Lyon, Paris, Marseille", "FR//"),
        ("Country: France\nCountry: France", "FR//"),
    ],
)
def test_several_guesses_for_a_field_are_none(reply, expected):
    assert named(reply) == expected


def test_a_list_of_every_country_names_none():
    names = [country.name for country in gazetteer().countries()]
    assert named(", ".join(names)) == named("Country: " + "\n".join(names)) == "//"


@pytest.mark.parametrize(
    "reply",
    [
        "-33.45, -70.65",
        "Coordinates: (−33.45, −70.65).",
        "Santiago (-33.45 -70.65), 2019",
        "33.45° S, 70.65° W",
        "33.45S 70.65W",
        "33.45°s, 70.65°w",
        "S 33.45, W 70.65",
        "70.65 W, 33.45 S",
        "33°27′S 70°39′W",
        "33° 27' 00\" S, 70° 39' 00\" W",
        "33.45 degrees south and 70.65 degrees west",
        "-33,45; -70,65",
        "33.45 s, 70.65 w",
        "33.45\xa0S,\xa070.65\xa0W",
        "33 27 S, 70 39 W",
        "33:27:00S 70:39:00W",
        r"$33.45^\circ S, 70.65^{\circ}\,\text{W}$",
        "-33.45 lat, -70.65 lon",
        "Latitude: 33.45 (South)\nLongitude: 70.65 (West)",
        "**Latitude:** -33.45\n**Longitude:** -70.65",
        "4. Latitude: -33.45\n5. Longitude: -70.65\n6. Confidence: 0.8",
        '{"lng": -70.65, "lat": -33.45, "confidence": 0.9}',
        '{"coordinates": [-33.45, -70.65]}',
        "Lat/Lon: -33.45, -70.65",
        "Coordinates (lon, lat): -70.65, -33.45",
        "The latitude is -33.45 and the longitude is -70.65.",
        "-33.45, -70.65 (33°27'S, 70°39'W)",
    ],
)
def test_coordinates_in_their_usual_notations(reply):
    assert parse_reply(reply).position == pytest.approx((-33.45, -70.65))


def test_whole_numbers_are_coordinates_only_when_said_to_be():
    assert parse_reply("Coordinates: 45, 4").position == parse_reply("45 N, 4 E").position == (45, 4)
    assert parse_reply("Routes 45, 4 meet here").position is None


@pytest.mark.parametrize(
    "reply",
    [
        "45.7, 4.8 or 48.8, 2.3",
        "Coordinates: 45.7, 4.8\nCoordinates: 48.8, 2.3",
        "45.7, 4.8, 48.8",
        "Latitude: 45.7 or 48.8\nLongitude: 4.8",
        "Coordinates: 45.7 to 48.8",
        "Coordinates: 45.7,",
        "Coordinates: 95.0, 4.8",
        "Coordinates: 45.0, 1e999",
        "Coordinates: nan, inf",
        "It is 25° and 3.5 km away",
    ],
)
def test_several_partial_or_impossible_positions_are_none(reply):
    assert parse_reply(reply).position is None


@pytest.mark.parametrize(
    "piece", ["{", " ", "1.", "1,", "9", "*", "not ", "Country: ", "lat ", "A.", ", ", "Paris or "]
)
def test_long_repetitive_replies_are_read(piece):
    assert parse_reply("Lyon " + piece * 2000 + " Oslo").position is None


PIECES = ["Country:", "City:", "Answer:", "Georgia", "Paris", "CA", "or", "not", "45.1", "°", "N", ",", "\n", "İ", "ſ"]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=6)).map(" ".join))
def test_any_text_gives_a_well_formed_guess(reply):
    guess = parse_reply(reply)
    assert all(name.places for name in guess.names.values())
    assert guess.position is None or (abs(guess.position[0]) <= 90 and abs(guess.position[1]) <= 180)
