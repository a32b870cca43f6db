"""Which of a table's columns go into which of a model's inputs."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from corkage_client._errors import InvalidRequest
from corkage_client._results import TensorMetadata
from corkage_client.tables.frames import Table

Ports = Mapping[str, TensorMetadata]
# This gives the positions of each input's columns.
Matches = dict[str, list[int]]

_LISTING = reprlib.Repr()
_LISTING.maxlist, _LISTING.maxstring = 30, 60


def match_columns(table: Table, ports: Ports, chosen: Sequence[Any] | None = None) -> Matches:
    """Each input takes the column of its name. A model's only input takes all columns in order, if none has its name.

    `chosen` narrows the columns down to these, and gives their order.
    """
    names = table.names
    positions = range(len(names)) if chosen is None else [_require(names, name, "was asked for") for name in chosen]
    if not ports:
        # Python code that declares no inputs gets every column.
        return {str(names[position]): [_require(names, names[position], "is there")] for position in positions}
    offered = [names[position] for position in positions]
    port, *others = ports.values()
    if not others and len(positions) == 1:
        return {port.name: list(positions)}
    if not others and len(port.shape) <= 2:
        # A matrix may well be called `x`, and have the columns `x` and `y`.
        named = find_column(offered, port.name) if _width(port) == 1 or port.name in map(str, offered) else None
        if named is None or not (_width(port) == 1 or table.holds_lists(positions[named])):
            return {port.name: list(positions)}
    return {name: [positions[_require(offered, name, "is an input of the model")]] for name in ports}


def check_width(names: Sequence[Any], matches: Matches, ports: Ports, option: str) -> None:
    """Refuses more or fewer columns than a matrix has. `option` is what the caller chooses columns with."""
    for name, positions in matches.items():
        if len(positions) != 1 and (width := _width(ports[name])) not in (-1, len(positions)):
            wanted = "a column of that name, or only one" if width == 1 else f"{width} columns, in order"
            raise InvalidRequest(
                f"Invalid table - the input {name!r} takes {wanted}, and there are {len(positions)}: "
                f"{_listed(names[position] for position in positions)}; choose among them with {option}"
            )


def find_column(names: Sequence[Any], wanted: Any) -> int | None:
    """A column of exactly that name wins. Otherwise letter case and spaces around the name do not count.

    skl2onnx writes an underscore for each character that cannot be in an identifier, and LightGBM for each space, so
    those fit too.
    """
    found = [position for position, name in enumerate(names) if (name == wanted) is True]
    if not found:
        key, folded = _folded(wanted), map(_folded, names)
        spellings = ((name, name.replace(" ", "_"), re.sub(r"\W", "_", name)) for name in folded)
        found = [position for position, each in enumerate(spellings) if key in each]
    if len(found) > 1:
        raise InvalidRequest(f"Invalid table - several columns could be {wanted!r}: {_listed(names[i] for i in found)}")
    return found[0] if found else None


def _require(names: Sequence[Any], wanted: Any, because: str) -> int:
    if (position := find_column(names, wanted)) is None:
        raise InvalidRequest(
            f"Invalid table - no column is called {wanted!r}, which {because}; it has {_listed(names)}"
        )
    return position


def _width(port: TensorMetadata) -> int:
    """The values in each row of a vector or a matrix, or -1 if that is open or unknown."""
    return 1 if len(port.shape) == 1 else port.shape[1] if port.shape else -1


def _folded(name: Any) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def _listed(names: Iterable[Any]) -> str:
    return _LISTING.repr(list(names))[1:-1] or "none"
