import numpy as np

from corkage import Tensor
from corkage.tools.tuning.samples import difference


def test_floats_agree_within_a_share_of_the_largest():
    def difference_of(*values):
        return difference([Tensor("y", np.float32([100, 0, np.nan]))], [Tensor("y", np.float32(values))], 1e-3)

    assert not difference_of(100, 0.09, np.nan)
    assert "y differs" in difference_of(100, 0.11, np.nan)
    assert "y differs" in difference_of(100, 0, 0)
