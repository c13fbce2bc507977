"""The likelihoods of classes, and their scores."""

import numpy as np
import pytest
import torch
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from torch.utils._python_dispatch import TorchDispatchMode

from dcgp_cuda import Prediction, RobustMax, Softmax, reference
from dcgp_cuda.data import Images
from dcgp_cuda.images.tasks import Classification

each_likelihood = pytest.mark.parametrize("kind", [Softmax, RobustMax])


def moments(*shape):
    generator = torch.manual_seed(0)
    return (
        2 * torch.randn(shape, generator=generator).double(),
        0.3 + torch.rand(shape, generator=generator).double(),
    )


@each_likelihood
@pytest.mark.parametrize("label", [-1, 3, 0.5])
def test_a_label_that_is_no_class_is_an_error_or_on_a_gpu_nan(kind, label, device):
    mean, var, y = (t.to(device) for t in (*moments(2, 3), torch.tensor([1, label])))
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"classes from 0 to 2; found {label}"):
            kind().expected_log_prob(mean, var, y)
    else:
        assert kind().to(device).expected_log_prob(mean, var, y).isnan().tolist() == [False, True]


def test_the_shared_grid_gives_the_chances_of_quadrature():
    mean, var = moments(5, 40)
    exact = RobustMax(points=150)
    chances = [reference.chance_largest(mean, var, y, exact.quadrature) for y in torch.arange(40)]
    expected = torch.stack(chances, -1)
    torch.testing.assert_close(exact._chances_on_a_grid(mean, var), expected, rtol=0, atol=2e-4)


class Sizes(TorchDispatchMode):
    """The largest tensor that is made, and the size of all."""

    largest = total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest, self.total = max(self.largest, result.nbytes), self.total + result.nbytes
        return result


@each_likelihood
def test_many_classes_take_bounded_memory_and_linear_work(kind):
    work = []
    for classes in 250, 1000:
        with Sizes() as sizes:
            probs = kind().predictive(*moments(2, 12, classes)).probs
        torch.testing.assert_close(probs.sum(1), torch.ones(12).double())
        assert sizes.largest < 5e6
        work.append(sizes.total)
    assert work[1] < 5 * work[0]


def scores_of(probs, y, names):
    images = Images(np.zeros((len(y), 1, 1, 1), np.uint8), labels=np.array([*names])[y.numpy()])
    return Classification(names).scores(Prediction(probs, None, None), images)


def test_the_scores_for_each_class_are_scikit_learns():
    probs = moments(200, 3)[0].round().softmax(1)  # with ties
    y = torch.multinomial(probs, 1)[:, 0]
    found = scores_of(probs, y, ["a", "b", "c"])
    assert found["auc"] == pytest.approx(roc_auc_score(y, probs, multi_class="ovr"))
    for name, score in ("precision", precision_score), ("recall", recall_score):
        ours = [each[name] for each in found["per_class"].values()]
        assert ours == pytest.approx(score(y, probs.argmax(1), average=None))


def test_a_score_that_is_undefined_is_none():
    found = scores_of(torch.tensor([[0.9, 0.1]]), torch.tensor([0]), "ab")
    assert found["auc"] is None
    assert found["per_class"]["b"] == {"precision": None, "recall": None, "count": 0}


def test_smoothing_is_torchs_cross_entropy_where_f_is_known():
    (mean, var), y = moments(6, 4), torch.arange(6) % 4
    expected = torch.nn.functional.cross_entropy(mean, y, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(
        Softmax(smoothing=0.2).expected_log_prob(mean, 0 * var, y), -expected
    )
