"""What the query of a URL asks of a plain answer, as in `?top_k=5&softmax=true`."""

from urllib.parse import parse_qsl

from corkage.errors import InvalidRequest, short_repr
from corkage_client.tables.classes import Ranking, ranking_of

_OPTIONS = ("top_k", "softmax", "output")
_SWITCH = {"": True, "true": True, "1": True, "false": False, "0": False}


def ranking_in(query: bytes) -> Ranking | None:
    """Other keys mean nothing, as in OVMS."""
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    options = dict(pairs)
    if "top_k" not in options and "softmax" not in options:
        return None
    # Nothing in the answer would show that its scores are not the probabilities that were meant.
    if slips := [key for key in options if key != "softmax" and key.lower().startswith("sof")]:
        raise InvalidRequest(f"Invalid option - {short_repr(slips[0])} (did you mean 'softmax'?)")
    if twice := [key for key in _OPTIONS if sum(key == other for other, _ in pairs) > 1]:
        raise InvalidRequest(f"Invalid option - {twice[0]} is given twice")
    if (softmax := _SWITCH.get(options.get("softmax", "false").lower())) is None:
        raise InvalidRequest(f"Invalid softmax - Expected: true or false; Actual: {short_repr(options['softmax'])}")
    top_k = options.get("top_k")
    if top_k is not None and not (top_k.isascii() and top_k.isdigit() and len(top_k) < 10):
        raise InvalidRequest(f"Invalid top_k - Expected: a whole number, 1 or more; Actual: {short_repr(top_k)}")
    return ranking_of(None if top_k is None else int(top_k), softmax, options.get("output"))
