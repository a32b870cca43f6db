import numpy as np
import pytest

from corkage import InvalidRequest, Tensor
from corkage.tensors.classification import top_classes


@pytest.mark.parametrize("shape", [(1, 600_000), (3, 200_000), (50_000, 11)])
def test_ranking_in_blocks_equals_one_stable_sort(shape):
    scores = np.random.default_rng(0).integers(0, 5000, shape).astype("f")
    scores[:, 0] = np.nan
    ranked = top_classes(Tensor("y", scores), 2, [], is_batched=True)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :2]
    assert [int(each.split(b":")[1]) for each in ranked.elements()] == expected.ravel().tolist()


def test_rows_without_scores_count_against_the_limit():
    with pytest.raises(InvalidRequest, match="at most 100000 classes"):
        top_classes(Tensor("y", np.zeros((2**28, 0), "f")), 1, [], is_batched=False)
