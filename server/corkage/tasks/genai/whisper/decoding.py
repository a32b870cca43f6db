"""Chooses the tokens for one window, much as the program does with which Whisper was published."""

import secrets
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from corkage.tasks.genai.whisper.network import Network
from corkage.tasks.genai.whisper.vocabulary import WhisperVocabulary
from corkage_client.wire.datatypes import Array

_RISING_TEMPERATURES = (0, 0.2, 0.4, 0.6, 0.8, 1)
_LEAST_TEMPERATURE = 1e-5
# Text that compresses better than this repeats itself.
_MOST_COMPRESSION = 2.4
_LEAST_AVG_LOGPROB = -1
_MOST_NO_SPEECH_PROB = 0.6
# Where Whisper suspects that nobody speaks, its tokens must have a chance of a half. What it makes up has less.
_LEAST_SURE_LOGPROB = -0.7
# A lone word fills so little of a window that Whisper mildly suspects silence, and the doubt about its end spoils the
# average. But its first token has a chance of a tenth or more, and what is made up for such a window has less.
_MOST_MILD_NO_SPEECH_PROB, _LEAST_FIRST_LOGPROB = 0.7, -2.3


class WindowAttempt(NamedTuple):
    # The end token is not among these.
    tokens: list[int]
    has_ended: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    # This is of the first token after the opening time.
    first_logprob: float

    @property
    def is_looping(self) -> bool:
        """A speaker may repeat words too, but then the text ends by itself. A draw may end any loop by chance."""
        return self.compression_ratio > _MOST_COMPRESSION and (self.temperature > 0 or not self.has_ended)

    @property
    def is_likely(self) -> bool:
        return self.avg_logprob >= _LEAST_AVG_LOGPROB


class Impression(NamedTuple):
    """What Whisper makes of a window before it is told anything."""

    no_speech_prob: float
    language_logits: dict[str, float]

    @property
    def is_of_speech(self) -> bool:
        return self.no_speech_prob <= _MOST_NO_SPEECH_PROB

    def is_overruled_by(self, attempt: WindowAttempt) -> bool:
        """Whether the attempt shows speech where Whisper has suspected none."""
        is_word = self.no_speech_prob <= _MOST_MILD_NO_SPEECH_PROB and attempt.first_logprob >= _LEAST_FIRST_LOGPROB
        return (is_word or attempt.avg_logprob >= _LEAST_SURE_LOGPROB) and not attempt.is_looping


class WindowDecoder:
    """Works on the window that it has heard last. `check_in` is called at each step, and may raise."""

    def __init__(self, network: Network, vocabulary: WhisperVocabulary, check_in: Callable[[], None]) -> None:
        self._network, self._vocabulary, self._check_in = network, vocabulary, check_in
        self._last: tuple[Array, Impression] | None = None

    def hear(self, samples: Array) -> Impression:
        # The samples that have told the language are often the first window too.
        if not (self._last and np.array_equal(samples, self._last[0])):
            self._check_in()
            self._network.hear(samples)
            self._last = samples, self._impression()
        return self._last[1]

    def _impression(self) -> Impression:
        vocabulary = self._vocabulary
        logits = self._network.begin([vocabulary.start])
        languages = {name: float(logits[token]) for name, token in vocabulary.languages.items()}
        return Impression(float(np.exp(logits[vocabulary.no_speech] - _log_sum(logits))), languages)

    def decode(self, prompt: list[int], temperature: float, impression: Impression) -> WindowAttempt | None:
        """The best attempt, or None if the window has no speech. At the temperature 0, a poor one is not the last."""
        is_chosen = temperature >= _LEAST_TEMPERATURE
        # A request that has not asked for chance gets the same answer every time.
        random, attempts = np.random.default_rng(secrets.randbits(64) if is_chosen else 0), []
        for each in [temperature] if is_chosen else _RISING_TEMPERATURES:
            attempts.append(attempt := self._attempt(prompt, each, random))
            if not impression.is_of_speech:
                return attempt if impression.is_overruled_by(attempt) else None
            if attempt.is_likely and not attempt.is_looping:
                return attempt
        return max(attempts, key=lambda attempt: (not attempt.is_looping, attempt.avg_logprob))

    def _attempt(self, prompt: list[int], temperature: float, random: np.random.Generator) -> WindowAttempt:
        vocabulary, tokens, logprobs = self._vocabulary, list[int](), list[float]()
        most = min(vocabulary.longest_sequence // 2, vocabulary.longest_sequence - len(prompt))
        while len(tokens) < most:
            self._check_in()
            logits = self._network.follow(tokens[-1:]) if tokens else self._network.begin(prompt)
            _rule_out(logits, tokens, vocabulary)
            # The largest of the logits with Gumbel's noise added is a draw from their softmax.
            token = int((logits + temperature * random.gumbel(size=len(logits)) if temperature else logits).argmax())
            logprobs.append(float(logits[token]) - _log_sum(logits))
            if token == vocabulary.end:
                break
            tokens.append(token)
        text = vocabulary.decode(tokens).strip().encode()
        scores = sum(logprobs) / (len(tokens) + 1), len(text) / len(zlib.compress(text)), sum(logprobs[1:2])
        return WindowAttempt(tokens, len(tokens) < most, temperature, *scores)


def _rule_out(logits: Array, tokens: list[int], vocabulary: WhisperVocabulary) -> None:
    """Leaves only tokens that continue a series of segments, each of which is a time, some text and a later time."""
    first_time = vocabulary.first_time
    logits[vocabulary.suppressed] = -np.inf
    times = [token for token in tokens if token >= first_time]
    if not times:
        logits[:first_time] = logits[vocabulary.latest_first_time + 1 :] = -np.inf
    elif len(times) % 2 == 0:
        logits[: vocabulary.end] = logits[first_time : times[-1]] = -np.inf
    elif tokens[-1] >= first_time:
        logits[first_time:] = -np.inf
    else:
        logits[first_time : times[-1] + 1] = -np.inf
    # The chance of a time is spread over many tokens, so they compete with the others as one.
    if _log_sum(logits[first_time:]) > logits[:first_time].max():
        logits[:first_time] = -np.inf


def _log_sum(logits: Array) -> float:
    most = float(logits.max())
    return most if most == -np.inf else most + float(np.log(np.exp(logits - most).sum()))
