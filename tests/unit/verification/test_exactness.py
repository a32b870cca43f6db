import numpy as np
import pytest

from corkage import Tensor
from corkage.config.accuracy import Accuracy
from corkage.verification.agreement import by_output
from corkage.verification.exactness import measured, shortfall

COSINE, TOP_CLASS, DIFFERENCE = Accuracy(cosine=0.97), Accuracy(top_class=0.95), Accuracy(difference=0.25)


def missed(accuracy, dtype="f", allows_for_chance=False, **outputs):
    """Each output has the reference's values and then the served ones."""
    sides = ([Tensor(name, np.array(pair[side], dtype)) for name, pair in outputs.items()] for side in (0, 1))
    return shortfall(accuracy, measured(accuracy, *sides), allows_for_chance=allows_for_chance)


def with_misses(misses, rows):
    return [[1, 0]] * rows, [[0, 1]] * misses + [[3, 2]] * (rows - misses)


def test_the_worst_vector_and_the_worst_value_count():
    assert not missed(COSINE, y=([[1, 0], [3, 4]], [[9, 0], [3.5, 4]]))
    assert missed(COSINE, y=([[1, 0], [3, 4]], [[1, 0], [4, 3]])) == "the output 'y' has a cosine of at least 0.96"
    assert not missed(DIFFERENCE, y=([0, 1000], [0.25, 1000]))
    assert missed(DIFFERENCE, y=([0, 1000], [0, 1000.5])) == "the output 'y' has a difference of up to 0.5"


def test_a_share_of_rows_keeps_its_top_class_or_its_label():
    assert not missed(TOP_CLASS, y=with_misses(2, 40))
    assert missed(TOP_CLASS, y=with_misses(3, 40)) == "the output 'y' has the same top class in 92.5% of rows"
    assert [bool(missed(TOP_CLASS, "i", y=([7] * 40, [1] * n + [7] * (40 - n)))) for n in (2, 3)] == [False, True]


def test_an_output_that_the_measure_says_nothing_of_has_to_stay_exact():
    boxes, scores = ([[1, 2, 3, 4]], [[1, 2, 3, 4.5]]), with_misses(0, 1)
    assert missed(TOP_CLASS, logits=scores, boxes=boxes).endswith("differs by 0.5, and top_class does not apply to it")
    assert not missed(TOP_CLASS, logits=scores, boxes=(boxes[0], boxes[0]))
    assert "cosine does not apply" in missed(COSINE, price=([[100]], [[101]]))


@pytest.mark.parametrize("accuracy", [COSINE, TOP_CLASS, DIFFERENCE])
def test_no_measure_lets_a_nan_or_another_shape_pass(accuracy):
    assert "NaN" in missed(accuracy, y=([[2, 1]], [[np.nan, 1]]))
    assert "and not" in missed(accuracy, y=([[2, 1]], [[2, 1], [2, 1]]))


@pytest.mark.parametrize(("true_share", "is_found_out"), [(0.96, False), (0.7, True)])
def test_live_answers_may_miss_by_chance_but_not_for_long(true_share, is_found_out):
    random, right = np.random.default_rng(0), Tensor("y", np.float32([[1, 0]]))
    same, other = (measured(TOP_CLASS, [right], [Tensor("y", np.float32([row]))]) for row in ([1, 0], [0, 1]))
    for _ in range(20):
        so_far, alarms = [], 0
        for is_kept in random.random(150) < true_share:
            so_far = by_output([*so_far, *(same if is_kept else other)])
            alarms += bool(shortfall(TOP_CLASS, so_far, allows_for_chance=True))
        assert bool(alarms) == is_found_out


def test_a_near_tie_is_no_miss():
    assert not missed(Accuracy(top_class=1), y=([[1, 1.000001, 0]], [[1.1, 1, 0]]))
    assert missed(Accuracy(top_class=1), y=([[1, 1.01, 0]], [[1.1, 1, 0]]))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 2, 8, 8), 1), ((1, 8, 8, 2), 3), ((1, 2, 6, 8), 1), ((5, 2, 1, 1), 1)]
)
def test_an_images_classes_are_found_on_either_side(shape, axis):
    scores = np.random.default_rng(0).random(shape)
    # This keeps the order along every other axis.
    swapped = scores + np.expand_dims([0, 10], [each for each in range(4) if each != axis])
    assert not missed(TOP_CLASS, y=(scores, scores * 2))
    assert "top class" in missed(TOP_CLASS, y=(scores, swapped))
