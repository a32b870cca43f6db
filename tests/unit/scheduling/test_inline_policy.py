import numpy as np

from corkage import Tensor
from corkage.scheduling.inline_policy import InlinePolicy

ROW, ROWS = [Tensor("x", np.zeros((1, 4)))], [Tensor("x", np.zeros((900, 4)))]


def test_only_shapes_that_were_quick_run_inline_and_one_slow_run_of_them_ends_that():
    policy = InlinePolicy(cost_follows_shape=True, cores=2)
    assert not policy.allows(ROW)
    policy.note_run(ROW, 1e-5)
    policy.note_run(ROWS, 3)
    assert policy.allows(ROW)
    assert not policy.allows(ROWS)
    policy.note_run(ROW, 3)
    policy.note_run(ROW, 1e-5)
    assert not policy.allows(ROW)


def test_a_model_whose_cost_may_follow_its_values_never_runs_inline():
    policy = InlinePolicy(cost_follows_shape=False, cores=2)
    policy.note_run(ROW, 1e-5)
    assert not policy.allows(ROW)
