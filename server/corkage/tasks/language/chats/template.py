"""A model's chat template, run in a sandbox as transformers would run it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from corkage.errors import InvalidField, TooLong, without_surrogates
from corkage.runtime.turns import Interruptible
from corkage.tasks.language.chats.own_text import OwnText

_PIECES_A_STEP = 16


class Writing(NamedTuple):
    """What a template is given besides the messages and the tools."""

    variables: dict[str, Any]
    most_characters: int
    # This is what the request calls its messages.
    field: str
    # This many characters are the server's own additions, and do not count towards the limit.
    added_characters: int = 0


class ChatTemplate:
    """What it writes has the template's control tokens in the alphabet of `own`."""

    def __init__(
        self, source: str, tool_source: str | None, special_tokens: dict[str, str], control_tokens: Collection[str]
    ) -> None:
        """A model may have a second template, for chats with tools."""
        # Only a server with a language model has Jinja.
        from corkage.tasks.language.chats import template_sandbox

        self.source, self.own = source + (tool_source or ""), OwnText(control_tokens)
        sandbox = template_sandbox.Sandbox(special_tokens, self.own)
        self._usual, self._fresh_limits = sandbox.read(source), template_sandbox.fresh_limits
        self._for_tools = sandbox.read(tool_source) if tool_source else self._usual

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], writing: Writing
    ) -> Interruptible[str]:
        given = {"add_generation_prompt": True, **writing.variables, **self._fresh_limits()}
        template, pieces, length = self._for_tools if tools else self._usual, [], -writing.added_characters
        try:
            for piece in template.generate(given, messages=messages, tools=tools or None):
                pieces.append(piece)
                if (length := length + len(piece)) > writing.most_characters:
                    break
                if not len(pieces) % _PIECES_A_STEP:
                    yield
        except Exception as error:  # A template can raise whatever Python does.
            reason = without_surrogates(self.own.plain(str(error)[:300]))
            raise InvalidField.of(writing.field, f"the model's chat template refuses them: {reason}") from None
        check_characters(length, writing)
        return self.own.with_joined_tokens("".join(pieces))


def check_characters(count: int, writing: Writing) -> None:
    if count > writing.most_characters:
        detail = f"Expected: at most {writing.most_characters} characters for this model; Actual: at least {count}"
        raise TooLong(f"The prompt is too long - {detail}", writing.field)
