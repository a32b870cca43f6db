"""A language model as a servable. It checks a request, and plans the engine's work for it."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from corkage.engines.genai.messages import CacheUse, Grammar, TextRequest, Tokens
from corkage.errors import InvalidField, LoadError
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.servables.generation.language.chat_style import ChatStyle, Tool
from corkage.servables.generation.language.chat_template import ChatTemplate, Message
from corkage.servables.generation.language.checker import Checker
from corkage.servables.generation.language.constraints import Constraint, ToolUse, grammar_for
from corkage.servables.generation.language.decoding import Decoder, Reading
from corkage.servables.generation.language.generation import Generation, Job
from corkage.servables.generation.language.parts import Text, ToolCall
from corkage.servables.generation.language.prompts import Prompt, PromptMaker
from corkage.servables.generation.language.recipe import LanguageRecipe
from corkage.servables.generation.language.reply_formats import (
    HARMONY,
    HERMES,
    THINK,
    THINK_END,
    TOOL_FORMATS,
    ReplyFormat,
)
from corkage.servables.generation.language.sampling import Options, picks_the_likeliest, sampling_config
from corkage.servables.generation.language.vocabulary import Vocabulary
from corkage.servables.generation.servable import GenerativeLoadSpec, GenerativeServable
from corkage.servables.tasks.servable import TextServable, work_on_texts
from corkage.servables.tasks.tokenization import Tokenizer
from corkage_client.wire.datatypes import Array

MOST_CHOICES = 128
_BEST_OF_LIMIT = 20
# Writing a message or a tool with a template is about as much work as decoding this many bytes.
_MESSAGE_WORK = 2**12


class Chat(NamedTuple):
    messages: list[Message]
    # Each has its tag in a message's text.
    images: Sequence[Array]
    # The prompt describes these tools, and `use` says which of them the reply may call.
    tools: Sequence[Tool]
    use: ToolUse
    template_variables: dict[str, Any]
    # This is what the request calls its messages.
    field: str


class _Shape(NamedTuple):
    """What a reply has to look like."""

    reply: ReplyFormat
    use: ToolUse
    content: Constraint | None
    # This is what the request calls its prompt.
    field: str

    @property
    def is_chat(self) -> bool:
        return self.field != "prompt"

    @property
    def held_tools(self) -> dict[str, Constraint]:
        """The tools whose calls have to fit their schemas."""
        held = (tool for tool in self.use.tools if self.use.is_forced or tool.function.get("strict"))
        return {tool.name: Constraint.of_schema(tool.parameters) for tool in held}


class LanguageModel(GenerativeServable, TextServable):
    def __init__(self, spec: GenerativeLoadSpec) -> None:
        super().__init__(spec)
        recipe: LanguageRecipe = spec.recipe
        assert spec.settings.max_length
        self._context, self._sampling = spec.settings.max_length, recipe.sampling
        self._stop_ids, self.takes_images = recipe.stop_ids | self._traits["stop_ids"], self._traits["takes_images"]
        self.tokenizer = Tokenizer(recipe.tokenizer_json, lower_case=False, truncation_side=None)
        self._vocabulary = Vocabulary(recipe.tokenizer_json, self.tokenizer)
        self._prompts = PromptMaker(self.tokenizer, self._vocabulary, self._context, recipe.vocabulary_size)
        self._checker, self._cache = Checker(recipe.grammar_tokenizer), CacheUse()
        self._hidden_ids: dict[tuple[str, ...], frozenset[int]] = {}
        self._style: ChatStyle | None = None
        self._why_no_chat = "it has no chat template"
        if "default" in recipe.templates:
            try:
                self._style = ChatStyle(ChatTemplate(recipe.templates, recipe.special_tokens), spec.settings)
            except (LoadError, InvalidField) as error:
                self._why_no_chat = str(error)
                self.warnings.append(f"it serves only completions, and no chat: {error}")

    async def chat(
        self, chat: Chat, content: Constraint | None, options: Options, memory: ByteReservation
    ) -> Generation:
        if not (style := self._style):
            raise InvalidField(f"Invalid model - {self._why_no_chat}; use /v1/completions", "model")
        self._prompts.check_length(len(chat.messages), chat.field, is_exact=False)
        work = _MESSAGE_WORK * (len(chat.messages) + len(chat.tools)) + memory.request_size
        arguments = chat.messages, chat.tools, chat.template_variables, self._prompts.most_characters
        text = await offload_if_large(work, style.prompt, *arguments)
        prompt = await work_on_texts([text], memory, lambda: self._prompts.of_chat(text, chat.images, chat.field))
        shape = _Shape(self._reply_format(style, chat.use, text), chat.use, content, chat.field)
        return await self._generation([prompt], shape, options, memory)

    async def complete(
        self,
        given: Sequence[str | Sequence[int]],
        content: Constraint | None,
        options: Options,
        memory: ByteReservation,
    ) -> tuple[Generation, list[Prompt]]:
        """The answers come prompt by prompt, with `n` for each."""
        self._check_choices(len(given) * options.n)
        if self.takes_images and not all(isinstance(each, str) for each in given):
            raise InvalidField("Invalid prompt - a vision model takes text, and not token ids", "prompt")
        prompts = await work_on_texts(given, memory, lambda: [self._prompts.of_completion(p, "prompt") for p in given])
        shape = _Shape(ReplyFormat(), ToolUse(), content, "prompt")
        return await self._generation(prompts, shape, options, memory), prompts

    def picks_the_likeliest(self, options: Options) -> bool:
        return picks_the_likeliest(sampling_config(options, self._sampling))

    def _reply_format(self, style: ChatStyle, use: ToolUse, prompt: str) -> ReplyFormat:
        tools = TOOL_FORMATS.get(style.tool_parser or "") if use.tools else None
        if "gptoss" in (style.tool_parser, style.reasoning_parser):
            tools = HARMONY
        elif use.is_forced:
            tools = tools or HERMES
        elif use.tools and not style.tool_parser:
            raise InvalidField(
                "Invalid tools - no parser reads this model's tool calls. Force a call with tool_choice, or give the "
                "model a tool_parser; none leaves the calls in the content",
                "tools",
            )
        # A template turns reasoning off by closing it before it has begun.
        ending = prompt[-64:].rstrip()
        may_think = style.reasoning_parser == "qwen3" and not ending.endswith(THINK_END)
        return ReplyFormat(tools, {tool.name for tool in use.tools}, may_think, may_think and ending.endswith(THINK))

    async def _generation(
        self, prompts: list[Prompt], shape: _Shape, options: Options, memory: ByteReservation
    ) -> Generation:
        guides_calls = bool(self._settings.enable_tool_guided_generation or shape.held_tools)
        grammar = grammar_for(shape.reply, shape.use, shape.content, guides_calls=guides_calls)
        self._check(options, grammar)
        sampling = sampling_config(options, self._sampling) | {"stop_token_ids": self._stop_ids}
        if echoes := options.echo and options.wants_log_probabilities:
            sampling["echo"] = True
        if grammar:
            compared = [*filter(None, [shape.content]), *shape.held_tools.values()]
            field = "response_format" if shape.content and not shape.use.is_forced else "tools"
            await self._checker.check_grammar(grammar, compared, field)

        seed, jobs = secrets.randbits(32) if options.seed is None else options.seed, []
        # The library gives a request's sequences only at its end, so each sampled answer is a request of its own.
        per_job = options.n if options.best_of > 1 else 1
        for number, prompt in enumerate(prompts):
            reading = self._reading(shape, options, grammar)._replace(echoed_tokens=len(prompt.ids) * echoes)
            limits = (options.max_tokens, self._settings.max_tokens_limit, self._context - len(prompt.ids))
            max_tokens = min(limit for limit in limits if limit is not None)
            given = (
                self._prompts.for_vision_model(prompt, shape.field) if self.takes_images and max_tokens else prompt.ids
            )
            for first in range(0, options.n, per_job):
                config = sampling | {"rng_seed": (seed + first) % 2**32}
                decoders = [Decoder(number * options.n + first + each, reading) for each in range(per_job)]
                jobs.append(Job(TextRequest(given, prompt.images, max_tokens, config, grammar), decoders, not first))
        return Generation(self, jobs, lambda decoder: self._verify(decoder, shape), memory)

    def _check(self, options: Options, grammar: Grammar | None) -> None:
        self._check_choices(options.n)
        limits = {
            "max_tokens": self._settings.max_tokens_limit,
            "best_of": self._settings.best_of_limit or _BEST_OF_LIMIT,
        }
        for field, most in limits.items():
            if most and (actual := getattr(options, field) or 0) > most:
                raise InvalidField(
                    f"Invalid {field} - Expected: at most {most} ({field}_limit); Actual: {actual}", field
                )
        searches_beams, scores_prompt = options.best_of > 1, options.echo and options.wants_log_probabilities
        caches_prefixes = self._settings.enable_prefix_caching is not False
        conflicts = [
            ("best_of", searches_beams and options.best_of < options.n, "it is less than n"),
            ("best_of", searches_beams and grammar, "beam search cannot follow a format or be made to call a tool"),
            ("best_of", searches_beams and (self.takes_images or options.echo), "not for a vision model or with echo"),
            ("best_of", searches_beams and options.ignore_eos, "beam search cannot ignore_eos"),
            ("ignore_eos", options.ignore_eos and grammar, "a format or a forced call has an end of its own"),
            ("echo", scores_prompt and self.takes_images, "a vision model gives no logprobs for its prompt"),
            ("echo", scores_prompt and caches_prefixes, "a prompt's logprobs need enable_prefix_caching to be false"),
        ]
        for field, applies, reason in conflicts:
            if applies:
                raise InvalidField(f"Invalid {field} - {reason}", field)

    def _check_choices(self, count: int) -> None:
        if count > (most := min(MOST_CHOICES, self.capacity)):
            raise InvalidField(f"Invalid n - Expected: at most {most} answers to a request; Actual: {count}", "n")

    def _reading(self, shape: _Shape, options: Options, grammar: Grammar | None) -> Reading:
        markers, vocabulary = shape.reply.markers, self._vocabulary
        if markers not in self._hidden_ids:
            shown = {marker.encode() for marker in markers}
            self._hidden_ids[markers] = frozenset(
                each for each in vocabulary.special_ids if vocabulary[each] not in shown
            )
        # A grammar has counted on the text of every token, special or not, and on no space before the first.
        is_exact = bool(grammar and grammar[0] != "TriggeredTags")
        hidden = self._hidden_ids[markers] if options.skip_special_tokens and not is_exact else ()
        drops_first_space = shape.is_chat and vocabulary.starts_with_space and not is_exact
        ends_at_first_call = not shape.use.allows_several
        return Reading(vocabulary, options, self._stop_ids, hidden, shape.reply, drops_first_space, ends_at_first_call)

    async def _verify(self, decoder: Decoder, shape: _Shape) -> None:
        calls = [part for part in decoder.parts if isinstance(part, ToolCall)]
        for call in calls:
            if schema := shape.held_tools.get(call.name):
                await self._checker.check_answer(schema, call.arguments, "tools")
        if calls or not decoder.has_ended_itself:
            return
        if shape.use.is_forced:
            raise InvalidField("Invalid tools - no arguments fit the schema, so the model made no call", "tools")
        if content := shape.content:
            is_whole = content.kind == "Regex" and not shape.reply.is_thinking
            answer = (part.text for part in decoder.parts if isinstance(part, Text) and part.kind == "content")
            await self._checker.check_answer(content, "".join(decoder.text if is_whole else answer), "response_format")

    def count_tokens(self, tokens: Tokens, seconds: float, *, is_first: bool) -> None:
        self._cache, counters, count = tokens.cache, self._counters, len(tokens.ids)
        counters.events["generated_tokens", None] += count
        if is_first:
            counters.first_token.add(seconds)
        elif count:
            counters.later_tokens.add(seconds / count, count)

    def count_prompt(self, tokens: int) -> None:
        self._counters.events["prompt_tokens", None] += tokens

    def gauges(self) -> dict[str, int]:
        gauges = super().gauges()
        used = self._cache.used_bytes if gauges["running"] else 0
        return gauges | {"kv_cache_bytes": self._cache.total_bytes, "kv_cache_used_bytes": used}

    def describe_task(self) -> dict[str, Any]:
        style = self._style
        return super().describe_task() | {
            "max_length": self._context,
            "chat": bool(style),
            "takes_images": self.takes_images,
            "tool_parser": style and style.tool_parser,
            "reasoning_parser": style and style.reasoning_parser,
            "sampling": self._sampling,
        }

    async def close(self) -> None:
        await self._checker.close()
