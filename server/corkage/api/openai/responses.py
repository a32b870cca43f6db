"""The Responses API, without its stored state."""

import sys
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count

from corkage.api.openai import text_schemas as schemas
from corkage.api.openai.conversations import chat_for, constraint_of, options_of
from corkage.api.openai.replies import Context, Document, EventStream, JsonReply, Reply, event
from corkage.tasks.language.generation import Generation
from corkage.tasks.language.model import LanguageModel
from corkage.tasks.language.replies.parts import Part, ToolCall

# Each kind of text has its own names for the events of its part and of its text, and for its part's index.
_NAMES = {
    "content": ("content_part", "output_text", "content_index"),
    "reasoning": ("reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}


async def responses(context: Context, request: schemas.ResponsesRequest) -> Reply:
    model, memory = await context.call.task(LanguageModel), context.call.memory
    chat = await chat_for(model, request, _messages(request), context)
    if request.truncation == "auto":
        chat = chat._replace(room_to_make=request.max_output_tokens or sys.maxsize)
    content, options = constraint_of(request.text.format), options_of(request, max_tokens=request.max_output_tokens)
    response = _Response(context.call.name, request, await model.chat(chat, content, options, memory))
    if request.stream:
        return EventStream(response.stream(), response.failure)
    async with aclosing(response.events()) as events:
        async for _ in events:
            pass
    return JsonReply(lambda: response.document, memory.request_size)


def _messages(request: schemas.ResponsesRequest) -> Iterator[schemas.ChatMessage]:
    """The reasoning, the text and the calls of one turn are items of their own here, and one message in a chat."""
    if request.instructions:
        yield schemas.ChatMessage.model_validate({"role": "system", "content": request.instructions})
    turn: schemas.ChatMessage | None = None
    for item in request.input:
        is_assistants = item.role == "assistant" if item.type == "message" else item.type != "function_call_output"
        if turn and not (is_assistants and _continues(turn, item)):
            yield turn
            turn = None
        if is_assistants:
            _add_to(turn := turn or schemas.ChatMessage(role="assistant"), item)
        elif item.type == "message":
            yield schemas.ChatMessage(role=item.role, content=_parts(item.content))
        else:
            yield schemas.ChatMessage(role="tool", content=_parts(item.output), tool_call_id=item.call_id)
    if turn:
        yield turn


def _continues(turn: schemas.ChatMessage, item: schemas.InputItem) -> bool:
    """A text after a call belongs to its turn, since a template expects the result next."""
    return item.type == "function_call" or (item.type == "message" and (bool(turn.tool_calls) or not turn.content))


def _add_to(turn: schemas.ChatMessage, item: schemas.InputItem) -> None:
    if item.type == "reasoning":
        turn.reasoning_content = "\n".join(part.value for part in item.content or item.summary)
    elif item.type == "function_call":
        function = schemas.CalledFunction(name=item.name, arguments=item.arguments)
        turn.tool_calls.append(schemas.PastToolCall(id=item.call_id, function=function))
    else:
        turn.content += _parts(item.content)


def _parts(given: list[schemas.InputPart]) -> list[schemas.ContentPart]:
    return [
        schemas.ContentPart(type="image_url", image_url=schemas.ImageUrl(url=part.value))
        if part.type == "input_image"
        else schemas.ContentPart(type="text", text=part.value)
        for part in given
    ]


def _repeated(request: schemas.ResponsesRequest) -> Document:
    """A response repeats much of its request, and LangChain reads there whether to parse the text."""
    plain = (
        "instructions",
        "max_output_tokens",
        "parallel_tool_calls",
        "temperature",
        "top_p",
        "truncation",
        "metadata",
    )
    given, choice = request.text.format, request.tool_choice
    text_format: Document = {"type": given.type}
    if given.type == "json_schema":
        text_format |= {"schema": given.json_schema, **given.model_dump(include={"name", "description", "strict"})}
    return {key: getattr(request, key) for key in plain} | {
        "text": {"format": text_format},
        "tools": [dict(tool) for tool in request.tools],
        "tool_choice": choice if isinstance(choice, str) else _choice_object(choice),
    }


def _choice_object(choice: schemas.NamedFunction | schemas.AllowedTools) -> Document:
    if isinstance(choice, schemas.NamedFunction):
        return {"type": "function", "name": choice.name}
    return {"type": "allowed_tools", "mode": choice.mode, "tools": list(map(_choice_object, choice.tools))}


class _Response:
    """Builds the response's document, and gives an event for each change to it."""

    def __init__(self, model: str, request: schemas.ResponsesRequest, generation: Generation) -> None:
        self._generation, self._numbers = generation, count()
        self._output: list[Document] = []
        # These are the kind and the pieces of the text that is being written.
        self._kind, self._pieces = "", list[str]()
        self.document: Document = _repeated(request) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def stream(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.events()) as events:
            async for each in events:
                yield event(each, is_named=True)

    def failure(self, error: Document) -> bytes:
        # A response's error has a fixed list of codes, in which these two say whose fault it is.
        code = "server_error" if error["type"] == "server_error" else "invalid_prompt"
        self.document |= {"status": "failed", "error": error | {"code": code}}
        return event(self._event("failed", response=self.document), is_named=True)

    async def events(self) -> AsyncGenerator[Document, None]:
        """An event shares objects with the document, so it has to be written before the next is taken."""
        # Nothing is sent before the first token, so that a refusal still has its status.
        opening, finish = ["created", "in_progress"], None
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                while opening:
                    yield self._event(opening.pop(0), response=self.document)
                for part in delta.parts:
                    for each in self._add(part):
                        yield each
                finish = delta.finish
        status = "incomplete" if finish == "length" else "completed"
        for each in self._end_text(status):
            yield each
        self.document |= {"status": status, "usage": self._usage()}
        self.document |= {"incomplete_details": {"reason": "max_output_tokens"}} if finish == "length" else {}
        yield self._event(status, response=self.document)

    def _add(self, part: Part) -> Iterator[Document]:
        if isinstance(part, ToolCall) or part.kind != self._kind:
            yield from self._end_text("completed")
        if isinstance(part, ToolCall):
            yield self._begin_item("fc", type="function_call", call_id=part.id, name=part.name, arguments="")
            yield self._of_item("function_call_arguments.delta", delta=part.arguments)
            yield self._of_item("function_call_arguments.done", name=part.name, arguments=part.arguments)
            yield self._end_item(status="completed", arguments=part.arguments)
            return
        of_part, of_text, index = _NAMES[part.kind]
        if not self._kind:
            self._kind = part.kind
            if part.kind == "reasoning":
                yield self._begin_item("rs", type="reasoning", summary=[])
            else:
                yield self._begin_item("msg", type="message", role="assistant", content=[])
            yield self._of_item(f"{of_part}.added", part=self._text_part(), **{index: 0})
        self._pieces.append(part.text)
        yield self._of_item(f"{of_text}.delta", delta=part.text, logprobs=[], **{index: 0})

    def _end_text(self, status: str) -> Iterator[Document]:
        if not self._kind:
            return
        (of_part, of_text, index), part = _NAMES[self._kind], self._text_part()
        yield self._of_item(f"{of_text}.done", text=part["text"], logprobs=[], **{index: 0})
        yield self._of_item(f"{of_part}.done", part=part, **{index: 0})
        yield self._end_item(status=status, **{index.removesuffix("_index"): [part]})
        self._kind, self._pieces = "", []

    def _text_part(self) -> Document:
        if self._kind == "reasoning":
            return {"type": "summary_text", "text": "".join(self._pieces)}
        return {"type": "output_text", "text": "".join(self._pieces), "annotations": []}

    def _begin_item(self, prefix: str, **fields: object) -> Document:
        self._output.append({"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, **fields: object) -> Document:
        self._output[-1] |= fields
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _of_item(self, kind: str, **fields: object) -> Document:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> Document:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _usage(self) -> Document:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "input_tokens": prompt,
            # Clients require these numbers, and the engine does not tell what it has done with its cache.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": self._generation.reasoning_tokens},
            "total_tokens": prompt + completion,
        }
