"""One key for the many ways to write a name: case, accents, punctuation and common abbreviations are dropped."""

import re
import unicodedata

WORD = re.compile(r"[^\W_]+")
_ACCENTS = re.compile("[\u0300-\u036f]")
_INITIALS = re.compile(r"\b(?:[A-Za-z]\.){1,4}[A-Za-z]\b\.?")
_APOSTROPHE = re.compile("['`’‘ʻʼ]")
_WITHOUT_DECOMPOSITION = dict(zip("øØłŁđĐðÐıħĦəƏʻʼ’‘", "oOlLdDdDihHaA''''", strict=True)) | {
    "æ": "ae",
    "Æ": "Ae",
    "œ": "oe",
    "Œ": "Oe",
    "þ": "th",
    "Þ": "Th",
}
_ODD_LETTER = re.compile(f"[{''.join(_WITHOUT_DECOMPOSITION)}]")
_SAR = re.compile(r"\b(Hong ?Kong|Maca[ou]),? \(?(?:SAR|Special Administrative Region)\b\)?(?: of(?: the)?\b)?", re.I)
_PLACEHOLDER = re.compile(
    r"(?:(?:country|region|state|province|city|town|location|place|name|data|value) )?"
    r"(?:(?:not|un|non|to be) ?(?:specified|known|available|applicable|provided|given|stated|set|found|listed|recorded|"
    r"reported|determined|identified|defined|named|assigned|confirmed|sure|clear|certain)|missing|none|null|nil|empty|"
    r"blank|other|various|tb[acd]|n [ad]|unk|no (?:data|info|information|name|value|country|region|state|city))"
    r"(?: (?:country|region|state|province|city|town|location|place|name|data|value))?"
)
_ABBREVIATIONS = {"st": "saint", "ste": "sainte", "mt": "mount", "ft": "fort"}

# Words that say what kind of place a name is, and that writers add or omit freely.
REGION_WORDS = frozenset(
    WORD.findall(
        "autonomous canton community department departement district division do emirate governorate kraj krai kray "
        "lan oblast oblysy prefecture province provincia region republic sheng state territory voivodeship"
    )
)
CITY_WORDS = frozenset(["city", "municipality", "shi", "si", "town", "village"])
_KINDS = "|".join(sorted(REGION_WORDS | CITY_WORDS | {"county"}))
_KIND_OF_PLACE = re.compile(rf"^(?:the |(?:{_KINDS}) (?:of|de|di) )|(?: (?:{_KINDS}))+$")


def fold(text: str) -> str:
    """`text` without accents, and with "U.S." as "US". Case and punctuation stay."""
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
        text = _ODD_LETTER.sub(lambda letter: _WITHOUT_DECOMPOSITION[letter[0]], text)
    if "." in text:
        text = _INITIALS.sub(lambda initials: initials[0].replace(".", "").upper(), text)
    return _SAR.sub(r"\1", text).replace("&", " and ")


def is_placeholder(name: str) -> bool:
    """Whether a label only says that the place is not known. Nan is a city, and NA a country."""
    return name.strip() in ("NaN", "nan") or bool(_PLACEHOLDER.fullmatch(" ".join(WORD.findall(name.lower()))))


def word_key(word: str) -> str:
    word = word.casefold()
    if len(word) <= 3:
        return _ABBREVIATIONS.get(word, word)
    return word.replace("ae", "a").replace("oe", "o").replace("ue", "u") if "e" in word else word  # Gaevle is Gävle


def name_key(name: str) -> str:
    name = fold(name)
    return word_key(name) if name.isalpha() else " ".join(map(word_key, WORD.findall(name)))


def name_keys(name: str) -> list[str]:
    """The key of `name`, then those of its shorter forms: "Henan Sheng" is also "Henan", and "Xi'an" is "Xian"."""
    key = name_key(name)
    if " " not in key:
        return [key] if key else []
    keys = [key, name_key(_APOSTROPHE.sub("", name))] if _APOSTROPHE.search(name) else [key]
    if (bare := _KIND_OF_PLACE.sub("", key)) != key:
        keys.append(bare)
    return keys
