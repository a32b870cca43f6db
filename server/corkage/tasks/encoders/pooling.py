"""Makes one vector of a text from the vectors of its tokens."""

from collections.abc import Callable, Sequence

import numpy as np

from corkage_client.wire.datatypes import Array


def _sum(tokens: Array, mask: Array) -> Array:
    # A product with the mask would let a NaN in the padding through.
    return np.asarray(tokens.sum(axis=1, where=mask[:, :, None]))


def _count(mask: Array) -> Array:
    return np.asarray(np.maximum(mask.sum(axis=1, keepdims=True, dtype=np.float32), 1))


def _weighted_mean(tokens: Array, mask: Array) -> Array:
    weights = mask * np.arange(1, mask.shape[1] + 1, dtype=np.float32)
    return _sum(tokens * weights[:, :, None], mask) / _count(weights)


def _last(tokens: Array, mask: Array) -> Array:
    return np.asarray(tokens[np.arange(len(mask)), -1 - mask[:, ::-1].argmax(axis=1)])


_POOLINGS: dict[str, Callable[[Array, Array], Array]] = {
    "CLS": lambda tokens, mask: tokens[np.arange(len(mask)), mask.argmax(axis=1)],
    "MEAN": lambda tokens, mask: _sum(tokens, mask) / _count(mask),
    "LAST": _last,
    "MAX": lambda tokens, mask: tokens.max(axis=1, where=mask[:, :, None], initial=-np.inf),
    "MEAN_SQRT_LEN": lambda tokens, mask: _sum(tokens, mask) / np.sqrt(_count(mask)),
    "WEIGHTED_MEAN": _weighted_mean,
}


def pool(poolings: Sequence[str], normalize: bool, values: Array, mask: Array) -> Array:
    """With no poolings, the values are vectors of texts already."""
    vectors = np.hstack([_POOLINGS[name](values, mask) for name in poolings]) if poolings else values
    return normalized(vectors) if normalize else vectors


def normalized(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))
