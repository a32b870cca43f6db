"""A language model as a servable. It checks a request, and plans the engine's work for it."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from corkage.errors import InvalidField
from corkage.runtime.byte_budget import ByteReservation
from corkage.tasks.genai.messages import CacheUse, Grammar, TextOrder, Tokens, seed_of
from corkage.tasks.generative import GenerativeLoadSpec, GenerativeServable
from corkage.tasks.language.chats.rendering import Chat, Chats
from corkage.tasks.language.constraints.checker import Checker
from corkage.tasks.language.constraints.grammar import Constraint, ToolUse
from corkage.tasks.language.constraints.shape import Shape
from corkage.tasks.language.generation import BestOf, Generation, TextJob
from corkage.tasks.language.loading import prepare_language
from corkage.tasks.language.prompts import Prompt, PromptMaker
from corkage.tasks.language.recipe import LanguageRecipe
from corkage.tasks.language.replies.decoding import Decoder, Reading
from corkage.tasks.language.replies.formats import ReplyFormat
from corkage.tasks.language.sampling import Options, picks_the_likeliest, sampling_config
from corkage.tasks.servable import TextServable

MOST_CHOICES = 128
_BEST_OF_LIMIT = 20


class LanguageModel(GenerativeServable, TextServable):
    prepare = staticmethod(prepare_language)

    def __init__(self, spec: GenerativeLoadSpec) -> None:
        super().__init__(spec)
        recipe: LanguageRecipe = spec.recipe
        assert spec.settings.max_length
        self._context, self._sampling = spec.settings.max_length, recipe.sampling
        self._stop_ids, self.takes_images = recipe.stop_ids | self._traits["stop_ids"], self._traits["takes_images"]
        self._prompts = PromptMaker(recipe, self._context)
        self.tokenizer, self._vocabulary = self._prompts.tokenizer, self._prompts.vocabulary
        self._checker = Checker(self._vocabulary[index] for index in range(self._vocabulary.size))
        self._cache = CacheUse()
        self._hidden_ids: dict[tuple[str, ...], frozenset[int]] = {}
        self._stop_strings, self._penalties = recipe.stop_strings, self._traits["penalties"]
        self._chats = Chats(recipe, spec.settings, self._prompts)
        self.warnings += self._chats.warnings

    async def chat(
        self, chat: Chat, content: Constraint | None, options: Options, memory: ByteReservation
    ) -> Generation:
        prompt, reply = await self._chats.read(chat, memory)
        guides_calls = bool(self._settings.enable_tool_guided_generation)
        shape = Shape(self._checker, reply, chat.use, content, guides_calls=guides_calls)
        return await self._generation([prompt], shape, options, memory, chat.field)

    async def complete(
        self,
        given: Sequence[str | Sequence[int]],
        content: Constraint | None,
        options: Options,
        memory: ByteReservation,
    ) -> tuple[Generation, list[Prompt]]:
        """The answers come prompt by prompt, with `n` for each."""
        self._check_choices(len(given), options)
        if self.takes_images and not all(isinstance(each, str) for each in given):
            raise InvalidField.of("prompt", "a vision model takes text, and not token ids")
        prompts = await self.tokenizer.run(self._prompts.of_completions(given, memory), list(map(len, given)))
        shape = Shape(self._checker, ReplyFormat(), ToolUse(), content, guides_calls=False)
        return await self._generation(prompts, shape, options, memory, "prompt"), prompts

    def picks_the_likeliest(self, options: Options) -> bool:
        return picks_the_likeliest(sampling_config(options, self._sampling, self._penalties))

    async def _generation(
        self, prompts: list[Prompt], shape: Shape, options: Options, memory: ByteReservation, field: str
    ) -> Generation:
        """`field` is what the request calls its prompt."""
        grammar = await shape.grammar()
        options = replace(options, stop=options.stop or self._stop_strings)
        sampling = sampling_config(options, self._sampling, self._penalties) | {"stop_token_ids": self._stop_ids}
        self._check(options, grammar, searches_beams=(searches_beams := "num_beams" in sampling))
        if echoes := options.echo and options.wants_log_probabilities:
            sampling["echo"] = True

        # The library gives a request's sequences only at its end, so each sampled answer is a request of its own.
        per_prompt, per_job = (1, options.n) if searches_beams else (max(options.n, options.best_of), 1)
        jobs: list[TextJob] = []
        for prompt in prompts:
            reading = self._reading(shape, options, grammar, field)._replace(echoed_tokens=len(prompt.ids) * echoes)
            limits = (options.max_tokens, self._settings.max_tokens_limit, self._context - len(prompt.ids))
            max_tokens = min(limit for limit in limits if limit is not None)
            given = self._prompts.for_vision_model(prompt, field) if self.takes_images and max_tokens else prompt.ids
            for number in range(per_prompt):
                seed = secrets.randbits(32) if options.seed is None else seed_of(options.seed, number)
                config = sampling | {"rng_seed": seed}
                request = TextOrder(given, prompt.images, max_tokens, config, grammar, rank=len(jobs))
                decoders = [Decoder(len(jobs) * per_job + each, reading) for each in range(per_job)]
                jobs.append(TextJob(request, decoders, not number))
        if per_prompt > options.n:
            return BestOf(self, jobs, shape.verify, memory, candidates=per_prompt, kept=options.n)
        return Generation(self, jobs, shape.verify, memory)

    def _check(self, options: Options, grammar: Grammar | None, *, searches_beams: bool) -> None:
        limits = {
            "max_tokens": self._settings.max_tokens_limit,
            "best_of": self._settings.best_of_limit or _BEST_OF_LIMIT,
        }
        for field, most in limits.items():
            if most and (actual := getattr(options, field) or 0) > most:
                raise InvalidField.of(field, f"Expected: at most {most} ({field}_limit); Actual: {actual}")
        self._check_choices(1, options)
        scores_prompt = options.echo and options.wants_log_probabilities
        caches_prefixes = self._settings.enable_prefix_caching is not False
        conflicts = [
            ("best_of", 1 < options.best_of < options.n, "it is less than n"),
            ("best_of", searches_beams and grammar, "beam search cannot follow a format or be made to call a tool"),
            ("best_of", searches_beams and (self.takes_images or options.echo), "no beams with images or with echo"),
            ("best_of", searches_beams and options.ignore_eos, "beam search cannot ignore_eos"),
            ("ignore_eos", options.ignore_eos and grammar, "a format or a forced call has an end of its own"),
            ("echo", scores_prompt and self.takes_images, "a vision model gives no logprobs for its prompt"),
            ("echo", scores_prompt and caches_prefixes, "a prompt's logprobs need enable_prefix_caching to be false"),
        ]
        for field, applies, reason in conflicts:
            if applies:
                raise InvalidField.of(field, reason)

    def _check_choices(self, prompts: int, options: Options) -> None:
        field = "best_of" if options.best_of > options.n else "n"
        if (count := prompts * max(options.n, options.best_of)) > (most := min(MOST_CHOICES, self.capacity)):
            detail = f"Expected: at most {most} answers or candidates to a request; Actual: {count}"
            raise InvalidField.of(field, detail)

    def _reading(self, shape: Shape, options: Options, grammar: Grammar | None, field: str) -> Reading:
        markers, vocabulary = shape.reply.markers, self._vocabulary
        if markers not in self._hidden_ids:
            shown = {marker.encode() for marker in markers}
            self._hidden_ids[markers] = frozenset(
                each for each in vocabulary.special_ids if vocabulary[each] not in shown
            )
        # A grammar has counted on the text of every token, special or not, and on no space before the first.
        is_exact = bool(grammar and grammar[0] != "TriggeredTags")
        hidden = self._hidden_ids[markers] if options.skip_special_tokens and not is_exact else ()
        drops_first_space = field != "prompt" and vocabulary.starts_with_space and not is_exact
        ends_at_first_call = not shape.use.allows_several
        return Reading(vocabulary, options, self._stop_ids, hidden, shape.reply, drops_first_space, ends_at_first_call)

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
        own = {"max_length": self._context, "takes_images": self.takes_images, "sampling": self._sampling}
        own["penalties"] = self._penalties
        return super().describe_task() | own | self._chats.describe()

    async def close(self) -> None:
        await self._checker.close()
