"""What the query of a URL asks of a plain answer, as in `?top_k=5&softmax=true`."""

from urllib.parse import parse_qsl

from corkage.errors import InvalidRequest, short_repr, suggestion
from corkage_client.tables.classes import Ranking, ranking_of

_OPTIONS = ("top_k", "softmax", "output")
_SWITCH = {"": True, "true": True, "1": True, "false": False, "0": False}


def ranking_in(query: bytes, *, allows_others: bool) -> Ranking | None:
    """KServe's requests have always been free to carry other keys, which mean nothing."""
    pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    if allows_others and "top_k" not in dict(pairs):
        return None
    options: dict[str, str] = {}
    for key, value in pairs:
        if key in options:
            raise InvalidRequest(f"Invalid option - {key} is given twice")
        if key in _OPTIONS:
            options[key] = value
        elif not allows_others:
            hint = suggestion(key, _OPTIONS)
            raise InvalidRequest(f"Invalid option - Expected: {', '.join(_OPTIONS)}; Actual: {short_repr(key)}{hint}")
    if (softmax := _SWITCH.get(options.get("softmax", "false").lower())) is None:
        raise InvalidRequest(f"Invalid softmax - Expected: true or false; Actual: {short_repr(options['softmax'])}")
    top_k = options.get("top_k")
    if top_k is not None and not (top_k.isascii() and top_k.isdigit() and len(top_k) < 10):
        raise InvalidRequest(f"Invalid top_k - Expected: a whole number, 1 or more; Actual: {short_repr(top_k)}")
    return ranking_of(None if top_k is None else int(top_k), softmax, options.get("output"))
