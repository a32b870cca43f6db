"""Writes a whole recording down, one window of its sound after another."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from corkage.errors import TooLong
from corkage.tasks.genai.whisper.decoding import WindowAttempt, WindowDecoder
from corkage.tasks.genai.whisper.messages import SAMPLE_RATE, TimedText, Transcript, TranscriptionOrder, Word
from corkage.tasks.genai.whisper.network import Network
from corkage.tasks.genai.whisper.sound import Sound, Span
from corkage.tasks.genai.whisper.spectrum import HOP
from corkage.tasks.genai.whisper.vocabulary import WhisperVocabulary
from corkage.tasks.genai.whisper.word_times import first_moments, split_words

# Whisper tells the time in moments of this many samples.
_MOMENT = 2 * HOP
# Each window has to move on by this much, or a recording could take thousands of them.
_LEAST_PROGRESS = SAMPLE_RATE
# Sound for which Whisper has written nothing once is mostly noise, so by itself it has to be clearly speech.
_MOST_DOUBT_OF_REST = 0.2


class _Phrase(NamedTuple):
    span: Span
    # These include the times.
    tokens: list[int]


class Transcription:
    """`check_in` is called at each step, and may raise to give the work up."""

    def __init__(
        self, request: TranscriptionOrder, network: Network, vocabulary: WhisperVocabulary, check_in: Callable[[], None]
    ) -> None:
        self._options, self._network, self._vocabulary = request.options, network, vocabulary
        self._possible_languages = request.options.languages or list(vocabulary.languages) or ["en"]
        self._keywords, self._prompt = self._contexts()
        self._decoder, self._sound = WindowDecoder(network, vocabulary, check_in), Sound(request.samples)
        self.transcript = Transcript(self._language(), [], [], round(len(request.samples) / SAMPLE_RATE, 3))

    def run(self) -> Iterator[str]:
        """Fills the transcript, and gives each piece of its text."""
        position, spoken, most = 0, 0, self._network.window_samples
        while window := self._sound.window_from(position, most):
            # The prompt is what came before, and so holds for one whole window, in however many parts that is heard.
            segments, position = self._write(window, self._prompt if spoken < most else [])
            spoken += position - window.start if segments else 0
            self.transcript.segments.extend(segments)
            yield from (segment.text for segment in segments)
        if not self.transcript.segments and len(self._possible_languages) > 1:
            self.transcript = self.transcript._replace(language=None)

    def _contexts(self) -> tuple[list[int], list[int]]:
        """The keywords, and as much of the prompt's end as fits. Whisper keeps half of its tokens for the answer."""
        options, encode, room = self._options, self._vocabulary.encode, self._vocabulary.longest_sequence // 2 - 1
        keywords = encode(f" {', '.join(options.keywords)}.") if options.keywords else []
        if len(keywords) > room:
            detail = f"Expected: at most {room} tokens; Actual: {len(keywords)}"
            raise TooLong(f"The keywords are too long - {detail}", "keywords")
        prompt = encode(f" {options.prompt}") if options.prompt else []
        return keywords, prompt[max(0, len(keywords) + len(prompt) - room) :]

    def _language(self) -> str | None:
        """It is told from the first speech, past any silence, noise or music."""
        if len(possible := self._possible_languages) == 1:
            return possible[0]
        impressions = []
        for samples in self._sound.without_silences(self._network.window_samples):
            impressions.append(self._decoder.hear(samples))
            if impressions[-1].is_of_speech:
                break
        clearest = min(impressions, key=lambda each: each.no_speech_prob, default=None)
        return max(possible, key=clearest.language_logits.__getitem__) if clearest else None

    def _opening(self) -> list[int]:
        vocabulary = self._vocabulary
        if not vocabulary.languages:
            return [vocabulary.start]
        task = vocabulary.translate if self._options.translates else vocabulary.transcribe
        return [vocabulary.start, vocabulary.languages[str(self.transcript.language)], task]

    def _write(self, window: Span, prompt: list[int]) -> tuple[list[TimedText], int]:
        """The window's segments, and the position up to which it has been written down."""
        vocabulary = self._vocabulary
        impression = self._decoder.hear(self._sound.levelled(window))
        context = [vocabulary.context, *self._keywords, *prompt] if self._keywords or prompt else []
        if not (attempt := self._decoder.decode(context + self._opening(), self._options.temperature, impression)):
            return [], window.end
        phrases, position = _phrases(attempt, window, vocabulary.first_time)
        scores = attempt.temperature, attempt.avg_logprob, attempt.compression_ratio, impression.no_speech_prob
        phrases = [each for each in phrases if vocabulary.decode(each.tokens).strip()]
        if phrases and self._options.times_words:
            self.transcript.words.extend(self._words(phrases, Span(window.start, phrases[-1].span.end)))
        segments = [
            TimedText(_seconds(start), _seconds(end), vocabulary.decode(tokens), tokens, window.start // HOP, *scores)
            for (start, end), tokens in phrases
        ]
        if phrases and position == window.end:
            position = self._passed_over(window, phrases[-1].span.end)
        return segments, position

    def _passed_over(self, window: Span, written: int) -> int:
        """Where speech begins that Whisper has left out, as it does a faint voice after a loud one, or else the end."""
        position = self._sound.rest_of(window, written)
        if not window.start + _LEAST_PROGRESS <= position < window.end:
            return window.end
        rest = self._sound.window_from(position, self._network.window_samples)
        is_speech = rest and self._decoder.hear(self._sound.levelled(rest)).no_speech_prob <= _MOST_DOUBT_OF_REST
        return position if is_speech else window.end

    def _words(self, phrases: list[_Phrase], heard: Span) -> Iterator[Word]:
        vocabulary = self._vocabulary
        tokens = [token for phrase in phrases for token in vocabulary.text_tokens(phrase.tokens)]
        # The attention at one token is that which predicts the next, and the last predicts the end.
        scores = self._network.attention([*self._opening(), vocabulary.no_times, *tokens])[:, -len(tokens) - 1 :]
        moments = first_moments(scores[..., : max(1, (heard.end - heard.start) // _MOMENT)])
        times, at = [_seconds(heard.start + moment * _MOMENT) for moment in moments], 0
        language = "en" if self._options.translates else str(self.transcript.language)
        for text, count in split_words(tokens, vocabulary, language):
            if text.strip():
                yield Word(text.strip(), times[at], times[at + count])
            at += count


def _phrases(attempt: WindowAttempt, window: Span, first_time: int) -> tuple[list[_Phrase], int]:
    """What lies between each two times, and the position from which to go on."""
    tokens = attempt.tokens
    times = [(index, token - first_time) for index, token in enumerate(tokens) if token >= first_time]
    marks = [(index, min(window.start + moment * _MOMENT, window.end)) for index, moment in times]
    phrases = [
        _Phrase(Span(start, end), tokens[first : last + 1])
        for (first, start), (last, end) in list(pairwise([*marks, (len(tokens), window.end)]))[::2]
    ]
    position, closed = window.end, phrases[: len(marks) // 2]
    # What follows the last closed phrase may run past the window or the tokens, and then the next window hears it.
    if (len(marks) % 2 or not attempt.has_ended) and closed and closed[-1].span.end >= window.start + _LEAST_PROGRESS:
        phrases, position = closed, closed[-1].span.end
    # Whatever starts past the window's end was made up for the silence that fills it.
    return [phrase for phrase in phrases if phrase.span.start < window.end], position


def _seconds(position: int) -> float:
    return round(position / SAMPLE_RATE, 3)
