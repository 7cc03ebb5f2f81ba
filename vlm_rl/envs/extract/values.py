"""Whether two values of a field are the same: as text, as amounts, or as dates."""

import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from rapidfuzz.distance import Levenshtein

from vlm_rl.envs.choices import FULL_WIDTH

_LONGEST_VALUE = 60  # characters in an amount or a date
# Not all of ISO 4217, whose codes include the words ALL, CUP, PEN and TOP.
_CODES = (
    "usd|eur|gbp|jpy|cny|rmb|inr|myr|idr|sgd|hkd|twd|krw|thb|vnd|php|aud|nzd|cad|mxn|brl|chf|sek|nok|dkk|pln|czk|huf"
    "|rub|aed|sar|zar"
)
_CURRENCY = rf"(?:(?:us|[acrs]|hk|nt|nz)?\$|[£¥฿₠-₿元円원]|(?:rm|rp|rs|kr)\.?|zł|{_CODES})"
_SAME_CURRENCY = {"€": "eur", "£": "gbp", "₹": "inr", "us$": "usd", "rm": "myr", "rp": "idr", "rmb": "cny"}
_AMOUNT = re.compile(rf"(-?)({_CURRENCY})? ?(-?)([\d.,' ]*\d) ?({_CURRENCY})? ?(%?)")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is over a thousand in one country, and under two in the next
# A leading zero marks an ID, which is text.
_WHOLE = r"0|[1-9]\d*|[1-9]\d{0,2}(?P<group>[.,' ])(?:\d{2,3}(?P=group))*\d{3}"
_DIGITS = re.compile(rf"(?P<whole>{_WHOLE}|(?=\.))(?:(?P<mark>[.,])(?P<fraction>\d+))?")
_DATE = re.compile(r"(\d+|[a-z]+)[-/., 年]+(\d+|[a-z]+)[-/., 月]+(\d+)[.日]?")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_DATE_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y")
_ALTERNATIVE = re.compile(r"\bor\b|[|;,/]")


class Number(str):
    """A JSON number, as it was written. A float would lose digits."""


class _Amount(NamedTuple):
    value: Decimal | str  # the text, where its value is ambiguous
    currency: str
    is_percent: bool


def plain(text: str) -> str:
    """Without case or spacing."""
    return _folded(text).replace(" ", "")


def are_same(given: str, truth: str) -> bool:
    if plain(given) == plain(truth):
        return True
    if max(len(given), len(truth)) > _LONGEST_VALUE:
        return False
    if (ours := _amount(given)) and (theirs := _amount(truth)):
        currencies = {ours.currency, theirs.currency} - {""}
        return (ours.value, ours.is_percent) == (theirs.value, theirs.is_percent) and len(currencies) < 2
    return (day := _date(given)) is not None and day == _date(truth)


def similarity(given: str, truth: str) -> float:
    """1 less the normalised edit distance. As in ANLS, half or less counts as 0, so two guesses in a row earn 0."""
    if are_same(given, truth):
        return 1.0
    if len(_ALTERNATIVE.findall(_folded(given))) > len(_ALTERNATIVE.findall(_folded(truth))):
        return 0.0
    score = Levenshtein.normalized_similarity(plain(given), plain(truth), score_cutoff=0.5)
    return score if score > 0.5 else 0.0


@lru_cache(maxsize=4096)
def _folded(text: str) -> str:
    return " ".join(normalize("NFC", text.translate(FULL_WIDTH).casefold()).replace("−", "-").split())


@lru_cache(maxsize=4096, typed=True)
def _amount(text: str) -> _Amount | None:
    if isinstance(text, Number):
        with suppress(ArithmeticError):
            return _Amount(Decimal(text), "", False)
    if not (match := _AMOUNT.fullmatch(_folded(text))):
        return None
    sign, before, inner_sign, digits, after, percent = match.groups("")
    if (sign and inner_sign) or (before and after):
        return None
    sign, currency, parts = sign + inner_sign, (before + after).rstrip("."), _DIGITS.fullmatch(digits)
    value: Decimal | str = sign + digits
    if parts and not _AMBIGUOUS.fullmatch(digits) and (not parts["mark"] or parts["mark"] != parts["group"]):
        value = Decimal(f"{sign}0{''.join(filter(str.isdecimal, parts['whole']))}.{parts['fraction'] or 0}")
    return _Amount(value, _SAME_CURRENCY.get(currency, currency), bool(percent))


@lru_cache(maxsize=4096)
def _date(text: str) -> date | tuple[str, ...] | None:
    """The day, if the text can mean only one. Otherwise its three parts, in their order.

    Libraries such as dateutil choose one reading, so every order is tried here.
    """
    if not (match := _DATE.fullmatch(_ORDINAL.sub("", _folded(text)))):
        return None
    written = " ".join(match.groups()).replace("sept ", "sep ")
    if len(days := _readings(written, "%Y")) == 1:
        return days.pop()
    return tuple(part.lstrip("0")[:4] for part in written.split()) if days or _readings(written, "%y") else None


def _readings(written: str, year: str) -> set[date]:
    days = set()
    for order in _DATE_ORDERS:
        for month in ("%m", "%b", "%B"):
            with suppress(ValueError):
                days.add(datetime.strptime(written, order.replace("%m", month).replace("%Y", year)).date())
    return days
