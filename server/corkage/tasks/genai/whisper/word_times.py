"""Times words by the moments to which the decoder attends as it writes them."""

import unicodedata

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corkage.tasks.genai.whisper.vocabulary import WhisperVocabulary
from corkage_client.wire.datatypes import Array

_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my")
_SMOOTHED_MOMENTS = 7
# No character has more bytes than this, and so none has more tokens.
_LONGEST_CHARACTER = 4


def split_words(tokens: list[int], vocabulary: WhisperVocabulary, language: str) -> list[tuple[str, int]]:
    """Each word, and how many of the tokens it takes. Punctuation stays with the word that it touches."""
    words, start = list[tuple[str, int]](), 0
    for end in range(1, len(tokens) + 1):
        text, count = vocabulary.decode(tokens[start:end]), end - start
        if text.endswith("\ufffd") and end < len(tokens) and count < _LONGEST_CHARACTER:
            continue
        stands_alone = language in _WITHOUT_SPACES and text and unicodedata.category(text[0])[0] not in "PM"
        if words and not (text[:1].isspace() or stands_alone):
            before, earlier = words.pop()
            text, count = before + text, earlier + count
        words.append((text, count))
        start = end
    return words


def first_moments(scores: Array) -> list[int]:
    """The moment at which each token starts, given the attention's scores by head, token and moment."""
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    # Some moments draw the attention of every token, and so say nothing about any.
    weights = (weights - weights.mean(axis=1, keepdims=True)) / (weights.std(axis=1, keepdims=True) + 1e-12)
    padded = np.pad(weights, [(0, 0), (0, 0), (_SMOOTHED_MOMENTS // 2,) * 2], "reflect")
    smoothed = [np.median(sliding_window_view(head, _SMOOTHED_MOMENTS, axis=1), axis=2) for head in padded]
    return _best_path(np.array(smoothed, np.float64).mean(axis=0))


def _best_path(gains: Array) -> list[int]:
    """The column at which the best path from corner to corner enters each row. It goes right, down, or both."""
    best, entries = np.cumsum(gains[0]), []
    for row in gains[1:]:
        diagonal, sums = np.concatenate([[-np.inf], best[:-1]]), np.cumsum(row)
        # The path that enters at a column gains this, and the row's sum up to wherever it leaves.
        entering = np.maximum(best, diagonal) - (sums - row)
        entries.append((entering, diagonal >= best))
        best = np.maximum.accumulate(entering) + sums
    last, columns = gains.shape[1] - 1, []
    for entering, is_diagonal in reversed(entries):
        columns.append(column := int(entering[: last + 1].argmax()))
        last = column - int(is_diagonal[column])
    return [0, *reversed(columns)]
