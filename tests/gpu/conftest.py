import numpy as np
import pytest

from tests.helpers import stripes


@pytest.fixture
def npz(tmp_path):
    (x, y), (test_x, test_y) = stripes(90), stripes(30, seed=1)
    np.savez(path := tmp_path / "stripes.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    return path
