"""Jinja's sandbox as transformers sets it up, with the changes that a server needs in a template's tree."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corkage.errors import UnreadableModel
from corkage.tasks.language.chats.own_text import OwnText

# A template cannot name this variable, which holds how many passes its loops have left.
_PASSES_LEFT = "passes left"
_MOST_PASSES = 2**21
# These only mark the assistant's tokens for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
# A string right within one of these is on its way into the prompt. Elsewhere it may be compared with a user's text.
_JOINING = (nodes.Output, nodes.Add, nodes.Concat, nodes.Mod, nodes.Assign, nodes.Getattr)
_OF_DICT = frozenset(dir(dict))


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self, special_tokens: dict[str, str], own: OwnText) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self._own, self._safe = own, dict[tuple[type, str], bool]()
        self.filters |= {"tojson": _to_json, "counted": _counted}
        self.globals |= {name: own.marked(token) for name, token in special_tokens.items()}
        self.globals |= {"raise_exception": _raise, "strftime_now": _now}

    def read(self, source: str) -> Template:
        try:
            tree = self.parse(_GENERATION_TAG.sub(_as_plain_block, source))
            self._mark_within(tree)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
            return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]
        except (TemplateError, RecursionError) as error:
            raise UnreadableModel(f"its chat template cannot be read: {error}") from None

    def _mark_within(self, parent: nodes.Node) -> None:
        is_joining = isinstance(parent, _JOINING) or (isinstance(parent, nodes.Filter) and parent.name == "format")
        for node in parent.iter_child_nodes():
            if isinstance(node, nodes.TemplateData):
                node.data = self._own.with_beginnings_marked(self._own.marked(node.data))
            elif isinstance(node, nodes.Const) and isinstance(node.value, str):
                marked = self._own.marked(node.value)
                node.value = self._own.with_beginnings_marked(marked) if is_joining else marked
            else:
                self._mark_within(node)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most of a template's time goes into look-ups, and Jinja finds a message's key only after an exception."""
        if type(obj) is dict and attribute not in _OF_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's answer is slow, and depends only on the type and the name."""
        if (key := (type(obj), attr)) not in self._safe:
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]


def fresh_limits() -> dict[str, Any]:
    """Each run of a template needs these among its variables."""
    return {_PASSES_LEFT: [_MOST_PASSES]}


@pass_context
def _counted(context: Context, items: Any) -> Any:
    """Some templates go through all messages for each one, which would take minutes for a long chat."""
    items = list(items) if isinstance(items, Iterator) else items
    left = context[_PASSES_LEFT]
    left[0] -= len(items)
    if left[0] < 0:
        raise ValueError(f"its loops would need more than {_MOST_PASSES} passes")
    return items


def _as_plain_block(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML and sorts the keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
