"""Finds by trial which types an owner's own code takes for its columns, since no file says that."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, islice, product

from corkage.servables.libraries.features import DATES, NAMES, NUMBERS, Feature
from corkage.servables.python.declarations import ANY_DATATYPE, CATEGORY, DATE

Features = Mapping[str, Feature | None]

_MOST_TRIALS = 300
_DATES_AS_TEXT = Feature(DATE, DATES.samples, is_left_as_text=True)
_OPEN = Feature(ANY_DATATYPE, NUMBERS.samples)


def settle_types(
    guess: Features, unknown: Sequence[str], hinted: Sequence[str], works: Callable[[Features], bool]
) -> Features:
    """A column that the code takes as numbers stays open, since 3, 3.0 and "3" may each mean something else to it.

    A later step knows categories for the `hinted` columns, which the code may or may not have passed on as they were.
    """
    found = next(filter(works, islice(_candidates(guess, unknown, hinted), _MOST_TRIALS)), None)
    if found is None:
        return {**guess, **dict.fromkeys([*unknown, *hinted], _OPEN)}

    def settled(name: str) -> Feature | None:
        takes_any_text = works({**found, name: NAMES})
        # Code that parses dates takes numbers too, as times since 1970.
        if not takes_any_text and works({**found, name: _DATES_AS_TEXT}):
            return _DATES_AS_TEXT
        own = found[name]
        if (own and own.datatype not in (CATEGORY, DATE, "BYTES")) or works({**found, name: NUMBERS}):
            return _OPEN
        return NAMES if takes_any_text and name in unknown else own

    return {**found, **{name: settled(name) for name in (*unknown, *hinted)}}


def _candidates(guess: Features, unknown: Sequence[str], hinted: Sequence[str]) -> Iterator[Features]:
    """Those that change the fewest columns come first."""
    yield guess
    for kind in (DATES, _DATES_AS_TEXT):
        yield {**guess, **dict.fromkeys(unknown, kind)}
    for count in range(1, len(unknown) + len(hinted) + 1):
        for names in combinations([*unknown, *hinted], count):
            others = ([NUMBERS, DATES] if name in hinted else [DATES, _DATES_AS_TEXT] for name in names)
            yield from ({**guess, **dict(zip(names, kinds, strict=True))} for kinds in product(*others))
