"""Chat completions and plain completions, whole or as a stream of chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from corkage.api.openai.conversations import chat_for, constraint_of, options_of
from corkage.api.openai.replies import Context, Document, EventStream, JsonReply, Reply, event
from corkage.api.openai.text_schemas import ChatRequest, ChoicesRequest, CompletionRequest
from corkage.tasks.language.generation import Generation
from corkage.tasks.language.model import LanguageModel
from corkage.tasks.language.prompts import Prompt
from corkage.tasks.language.replies.decoding import Delta, TokenProbability
from corkage.tasks.language.replies.parts import Part, Text, ToolCall

# A token takes about this many bytes of a reply, with its probability.
_TOKEN_BYTES = 128


async def chat_completions(context: Context, request: ChatRequest) -> Reply:
    model = await context.call.task(LanguageModel)
    max_tokens = request.max_completion_tokens or request.max_tokens
    options = options_of(request, max_tokens=max_tokens, wants_log_probabilities=request.logprobs)
    chat = await chat_for(model, request, request.messages, context)
    generation = await model.chat(chat, constraint_of(request.response_format), options, context.call.memory)
    return await _ChatWriter(context.call.name, request, generation).reply()


async def completions(context: Context, request: CompletionRequest) -> Reply:
    model = await context.call.task(LanguageModel)
    options = options_of(request, wants_log_probabilities=request.logprobs is not None)
    content = constraint_of(request.response_format)
    generation, prompts = await model.complete(request.prompt, content, options, context.call.memory)
    # The engine tells only of the token that it chose, which must not pass for the likeliest unless it is.
    knows_top = request.logprobs == 0 or (request.logprobs == 1 and not content and model.picks_the_likeliest(options))
    return await _CompletionWriter(context.call.name, request, generation, prompts, knows_top).reply()


class _Writer(ABC):
    """A whole reply is written from the sum of the deltas that a stream would have, so the two cannot disagree."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, request: ChoicesRequest, generation: Generation) -> None:
        self._request, self._generation = request, generation
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    @abstractmethod
    def _fields(self, delta: Delta, *, is_first: bool) -> Document:
        """What a choice has besides its index and its finish reason."""

    async def reply(self) -> Reply:
        if self._request.stream:
            return EventStream(self._events())
        sums = await self._generation.whole()

        def document() -> Document:
            choices = list(map(self._choice, sums))
            return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

        return JsonReply(document, _TOKEN_BYTES * sum(len(each.parts) + len(each.probabilities) for each in sums))

    async def _events(self) -> AsyncGenerator[bytes, None]:
        with_usage = self._request.stream_options.include_usage
        head: Document = self._head | {"object": self.chunk_object} | ({"usage": None} if with_usage else {})
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                yield event(head | {"choices": [self._choice(delta)]})
        usage = event(head | {"choices": [], "usage": self._usage()}) if with_usage else b""
        yield usage + b"data: [DONE]\n\n"

    def _choice(self, delta: Delta) -> Document:
        fields = self._fields(delta, is_first=delta.choice not in self._begun)
        self._begun.add(delta.choice)
        return {"index": delta.choice, **fields, "finish_reason": delta.finish}

    def _usage(self) -> Document:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _ChatWriter(_Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, request: ChatRequest, generation: Generation) -> None:
        super().__init__(model, request, generation)
        self._has_probabilities = request.logprobs
        self._calls: Counter[int] = Counter()

    def _fields(self, delta: Delta, *, is_first: bool) -> Document:
        content, reasoning = _text(delta.parts, "content"), _text(delta.parts, "reasoning")
        calls = [self._call(delta.choice, part) for part in delta.parts if isinstance(part, ToolCall)]
        # A client joins what the deltas have under each key, so the role may come only once.
        message: Document = {"role": "assistant", "content": None if calls else ""} if is_first else {}
        message |= {"content": content} if content else {}
        # Clients look for the reasoning under either name.
        message |= {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}
        message |= {"tool_calls": calls} if calls else {}
        entries = {"content": list(map(_chat_entry, delta.probabilities))} if self._has_probabilities else None
        return {"delta" if self._request.stream else "message": message, "logprobs": entries}

    def _call(self, choice: int, call: ToolCall) -> Document:
        index = {"index": self._calls[choice]} if self._request.stream else {}
        self._calls[choice] += 1
        return index | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class _CompletionWriter(_Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, request: CompletionRequest, generation: Generation, prompts: list[Prompt], knows_top: bool
    ) -> None:
        super().__init__(model, request, generation)
        self._has_probabilities, self._has_top_logprobs = request.logprobs is not None, knows_top and not request.echo
        # Both lists have an entry for each choice.
        self._echoes = [prompt.text if request.echo else "" for prompt in prompts for _ in range(request.n)]
        self._offsets = [0 if request.echo else len(prompt.text) for prompt in prompts for _ in range(request.n)]

    def _fields(self, delta: Delta, *, is_first: bool) -> Document:
        text = (self._echoes[delta.choice] if is_first else "") + _text(delta.parts, "content")
        return {"text": text, "logprobs": self._probabilities(delta) if self._has_probabilities else None}

    def _probabilities(self, delta: Delta) -> Document:
        texts, values, offsets = [], [], []
        for token, log_probability in delta.probabilities:
            texts.append(token.decode(errors="backslashreplace"))
            values.append(log_probability)
            offsets.append(self._offsets[delta.choice])
            # Every byte but those that continue a character begins one.
            self._offsets[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in token)
        top = [{text: value} for text, value in zip(texts, values, strict=True)] if self._has_top_logprobs else None
        return {"tokens": texts, "token_logprobs": values, "text_offset": offsets, "top_logprobs": top}


def _text(parts: list[Part], kind: str) -> str:
    return "".join([part.text for part in parts if isinstance(part, Text) and part.kind == kind])


def _chat_entry(each: TokenProbability) -> Document:
    text = each.token.decode(errors="backslashreplace")
    return {"token": text, "logprob": each.log_probability, "bytes": list(each.token), "top_logprobs": []}
