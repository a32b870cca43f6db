import numpy as np
import pytest

from corkage import Tensor
from corkage.verification.agreement import agreement_of, by_output, compare_answers, worst_beyond


def agreement(name, expected, actual, dtype="f"):
    return agreement_of(Tensor(name, np.array(expected, dtype)), Tensor(name, np.array(actual, dtype)))


def test_rows_that_keep_their_top_class_are_counted():
    found = agreement("logits", [[1, 0.5]] * 40, [[0.5, 0.75]] * 3 + [[1, 0.75]] * 37)
    assert (found.top_class_kept, found.rows) == (37, 40)


def test_the_worst_row_gives_the_cosine():
    found = agreement("sentence_embedding", [[1, 0], [3, 4]], [[2, 0], [4, 3]])
    assert (found.lowest_cosine, found.worst.share) == (pytest.approx(0.96), 0.25)
    assert agreement("embedding", [[1, 0]], [[0, 0]]).lowest_cosine == 0
    assert agreement("embedding", [[0, 0]], [[0, 0]]).lowest_cosine == 1


def test_one_wrong_token_among_many_gives_the_cosine():
    tokens = np.ones((1, 512, 4))
    assert agreement("last_hidden_state", tokens, tokens * np.sign(np.arange(512) - 0.5)[:, None]).lowest_cosine == -1


def test_no_measure_excuses_another_integer_or_a_nan():
    for found in (agreement("class", [[1, 2]], [[1, 3]], dtype="i"), agreement("logits", [[2, 1]], [[np.nan, 1]])):
        assert not found.is_within(np.inf)


def test_floats_agree_within_a_share_of_the_largest():
    def worst(*values):
        answers = [Tensor("y", np.float32([100, 0, np.nan]))], [Tensor("y", np.float32(values))]
        return worst_beyond(1e-3, compare_answers(*answers))

    assert not worst(100, 0.09, np.nan)
    assert "y differs" in str(worst(100, 0.11, np.nan))
    assert "y differs" in str(worst(100, 0, 0))


def test_each_reply_of_a_stream_is_compared_and_counted():
    one, two = Tensor("y", np.float32([1])), Tensor("y", np.float32([2]))
    assert [each.worst.share for each in compare_answers([one, one], [two, one])] == [1]
    assert [str(each) for each in compare_answers([one, two], [one])] == ["y is missing"]


def test_pairs_that_are_merged_give_what_one_pair_of_all_their_rows_does():
    random = np.random.default_rng(0)
    expected = random.random((12, 5))
    actual = expected + random.normal(0, 0.2, expected.shape)
    for name in ("logits", "embedding"):
        (merged,) = by_output(agreement(name, expected[start::3], actual[start::3]) for start in range(3))
        whole = agreement(name, expected, actual)
        assert merged._replace(worst=None) == whole._replace(worst=None)
