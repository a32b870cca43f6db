"""Notices when a version that gets the requests which name no version has other ports than the one before it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from corkage.lifecycle.plan import VersionSpec
from corkage.servables.descriptions import ServableInfo
from corkage.serving.routing import Routes
from corkage.tensors.element_types import ANY_TYPE
from corkage.tensors.ports import Ports

_MOST_DIFFERENCES = 8


class Interface(NamedTuple):
    version: int
    spec: VersionSpec
    info: ServableInfo


class InterfaceWatch:
    """Remembers the ports of a model's default version, since that version is gone by the time anyone asks."""

    def __init__(self) -> None:
        self._default: Interface | None = None
        self._takeover: dict[int, str] = {}

    def warnings(self, known: Mapping[int, Interface], routes: Routes) -> dict[int, str]:
        """A warning for each version whose interface has changed."""
        if default := known.get(routes.default or 0):
            self._follow(default, routes)
        warnings = dict(self._takeover)
        candidates = [known[version] for version in sorted(routes.weights) if version in known]
        candidates = candidates or list(filter(None, [default]))
        if shadow := known.get(routes.shadow or 0):
            candidates.append(shadow)
        for each in candidates[1:]:
            if warning := interface_change(candidates[0].version, candidates[0].info, each.info):
                warnings[each.version] = warning
        return warnings

    def _follow(self, default: Interface, routes: Routes) -> None:
        before, self._default = self._default, default
        if not before or (before.version, before.spec.source) == (default.version, default.spec.source):
            return
        is_same_model = before.spec.entry.settings.base_path == default.spec.entry.settings.base_path
        # Versions that both have a weight are compared with each other anyway.
        warning = None
        if is_same_model and (before.version == default.version or before.version not in routes.weights):
            warning = interface_change(before.version, before.info, default.info)
        self._takeover = {default.version: warning} if warning else {}


def interface_change(version: int, old: ServableInfo, new: ServableInfo) -> str | None:
    """What a client that was written for `old`, which is that version, would find changed."""
    found = [*_differences("input", old.inputs, new.inputs), *_differences("output", old.outputs, new.outputs)]
    more = [f"and {len(found) - _MOST_DIFFERENCES} more"] if len(found) > _MOST_DIFFERENCES else []
    listed = "; ".join([*found[:_MOST_DIFFERENCES], *more])
    return f"its interface differs from that of version {version}: {listed}" if found else None


def _differences(side: str, old: Ports, new: Ports) -> Iterator[str]:
    # Python code need not declare its ports, and a graph's types may not be known.
    if not old or not new:
        return
    for before in old:
        if not (after := new.find(before.name)):
            yield f"the {side} {before.name!r} is gone"
        elif before.datatype != after.datatype and ANY_TYPE not in (before.element_type, after.element_type):
            yield f"the {side} {before.name!r} is {after.datatype}, and was {before.datatype}"
        elif before.shape.rank != after.shape.rank and None not in (before.shape.rank, after.shape.rank):
            yield f"the {side} {before.name!r} is {after.shape}, and was {before.shape}"
    for after in new.required:
        if after.names.isdisjoint(old.names):
            yield f"the {side} {after.name!r} is new"
