import numpy as np
import pytest

from tests.gpu.runs import perturb_few_copies
from tests.helpers import stripes


@pytest.fixture(autouse=True)
def novelty_copies():
    """A test that judges the novelty score overrides this."""
    # `monkeypatch` would outlive the stand-in, and put back what a test patched of it.
    with pytest.MonkeyPatch.context() as patch:
        perturb_few_copies(patch)
        yield


@pytest.fixture
def npz(tmp_path):
    (x, y), (test_x, test_y) = stripes(90), stripes(30, seed=1)
    np.savez(path := tmp_path / "stripes.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    return path
