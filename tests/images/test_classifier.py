"""From the user's pixels and labels to predictions."""

import numpy as np
import pytest
import torch

from dcgp_cuda import Classifier, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError
from dcgp_cuda.images import metrics
from dcgp_cuda.models.preprocessing import Standardise
from tests.helpers import small, stripes


def trained(folder, images, labels, **changes):
    return train(Images.of(images, labels, layout="NCHW"), folder, small(**changes), device="cpu")


def accuracy(classifier, images, labels):
    return classifier.scores(Images.of(images, labels, layout="NCHW"))["accuracy"]


@pytest.mark.parametrize(("precision", "scale"), [("float32", 255), ("bfloat16", 256)])
def test_floats_and_bytes_train_alike(tmp_path, precision, scale):
    """In bfloat16 the least difference in a pixel grows as it trains, so its scale is exact."""
    images, labels = stripes()
    from_bytes = trained(tmp_path / "a", images, labels, steps=60, precision=precision)
    from_floats = trained(tmp_path / "b", images / scale, labels, steps=60, precision=precision)
    unseen, truth = stripes(seed=1)
    assert accuracy(from_bytes, unseen, truth) == accuracy(from_floats, unseen / scale, truth) == 1
    found, expected = from_floats.predict(unseen / scale), from_bytes.predict(unseen)
    torch.testing.assert_close(found.probs, expected.probs, rtol=0, atol=0.005)


def test_another_scale_is_converted_or_refused():
    images, labels = stripes()
    on_bytes = Classifier.from_data(Images.of(images, labels), small())
    on_floats = Classifier.from_data(Images.of(images / 255, labels), small())

    def seen(classifier, pixels):
        return next(classifier.inputs(pixels, len(pixels)))

    expected = seen(on_bytes, images)
    for classifier, pixels in (
        (on_floats, images),
        (on_floats, images / 255),
        (on_bytes, images * 1.0),
    ):
        torch.testing.assert_close(seen(classifier, pixels), expected)
    wrong = [
        (on_bytes, images / 255),
        (on_bytes, images.astype(np.uint16) * 257),
        (on_bytes, (images - 128.0) / 50),
        (on_floats, images * 1.0),
        (on_floats, images / 127.5 - 1),
        (on_floats, (images > 128).astype(np.uint8)),
    ]
    for classifier, pixels in wrong:
        with pytest.raises(InputError, match="was trained on"):
            classifier.predict(pixels)
    assert on_bytes.predict(images // 200).probs.isfinite().all()  # dark, but bytes all the same


@pytest.mark.parametrize("channels", [1, 3])
def test_one_image_or_none_in_any_form(channels):
    images, labels = stripes(shape=(channels, 8, 9))
    classifier = Classifier.from_data(Images.of(images, labels), small())
    expected = classifier.predict(images).entropy[:1]
    one = images[0]
    for form in one, one.transpose(1, 2, 0), one.squeeze(), torch.from_numpy(one[None]):
        torch.testing.assert_close(classifier.predict(form).entropy, expected, rtol=1e-4, atol=0)
    assert classifier.predict(images[:0]).probs.shape == (0, 3)
    with pytest.raises(InputError, match=rf"\({channels}, 8, 9\)"):
        classifier.predict(images[..., :7])


def test_more_images_are_predicted_in_more_batches_of_the_same_size(threads):
    threads(2)  # a batch has a share for each
    images, labels = stripes(2000)
    classifier = Classifier.from_data(Images.of(images, labels), small())
    sizes = []
    classifier.model.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    classifier.predict(images)
    largest = max(sizes)
    assert len(classifier.predict(images.repeat(3, 0)).probs) == 6000
    assert max(sizes) == largest


@pytest.mark.parametrize("names", [[42, 3, 7], ["ant", "=bee", "çat"], [True, False]])
def test_predictions_use_the_users_labels(tmp_path, names):
    images, indices = stripes(classes=len(names))
    labels = np.array(names)[indices]
    classifier = trained(tmp_path, images, labels, steps=60)
    predicted = [classifier.classes[i] for i in classifier.predict(images).probs.argmax(1)]
    assert predicted == labels.tolist()
    some = indices > 0  # a class that is missing from the test set shifts no other
    assert accuracy(classifier, images[some], labels[some]) == 1
    with pytest.raises(InputError, match="not trained on"):
        accuracy(classifier, images, indices + 100)


@pytest.mark.parametrize(
    ("count", "classes", "shape", "changes"),
    [
        (200, 100, (1, 8, 8), {}),
        (2, 2, (1, 8, 8), {"inducing": 200}),
        (20, 2, (1, 8, 8), {"channels": 30, "mean": "linear"}),
        (20, 2, (1, 8, 8), {"channels": 30}),
        (20, 2, (5, 1, 1), {"layers": "1:1,1:1"}),
        (20, 2, (3, 11, 30), {"whiten": True, "flip": True, "shift": 2, "positions": True}),
        (20, 2, (1, 8, 8), {"inducing": 1, "channels": 1, "batch_size": 1}),
    ],
)
def test_unusual_data_trains(tmp_path, count, classes, shape, changes):
    images, labels = stripes(count, classes, shape)
    images[:, :, 0, -1] = 7 if shape[1] > 1 else images[:, :, 0, -1]  # a constant pixel
    images[:, 1:2] = 7  # and channel
    classifier = trained(tmp_path, images, labels, **changes)
    probs = classifier.predict(images, layout="NCHW").probs
    torch.testing.assert_close(probs.sum(1), torch.ones(count).double())
    assert probs.shape == (count, classes)


def test_data_that_cannot_train_says_what_is_lacking(tmp_path):
    images, labels = stripes()
    with pytest.raises(InputError, match="at least two classes"):
        trained(tmp_path, images[:1], labels[:1])
    with pytest.raises(InputError, match="every pixel"):
        trained(tmp_path, images * 0, labels)


def test_scores_on_a_worked_example():
    probs = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]]).double()
    assert metrics.scores(probs, torch.tensor([0, 1, 1])) == pytest.approx(
        {
            "accuracy": 2 / 3,
            "nll": -np.log(0.9 * 0.1 * 0.7) / 3,
            "ece": 2 / 3 * 0.4 + 1 / 3 * 0.3,
            "count": 3,
        }
    )
    assert metrics.auroc(torch.tensor([0.1, 0.5]), torch.tensor([0.3, 0.9])) == 0.75


def test_whitening_decorrelates_neighbouring_pixels():
    torch.manual_seed(0)
    images = torch.nn.functional.avg_pool2d(torch.randn(200, 3, 18, 18), 3, 1)

    def correlation(whiten, *ridge):
        standardise = Standardise(3, whiten)
        standardise.fit(images, *ridge)
        x = standardise(images)
        assert float(x.std()) == pytest.approx(1, abs=0.1)
        return float((x[..., 1:] * x[..., :-1]).mean())

    assert abs(correlation(whiten=True)) < 0.5 * correlation(whiten=False)
    assert correlation(True) < correlation(True, 1.0) < correlation(False)


def test_augmentation_only_flips_and_shifts(device):
    torch.manual_seed(0)
    image = torch.arange(2 * 5 * 6.0, device=device).view(1, 2, 5, 6)
    padded = [
        torch.nn.functional.pad(each, (1,) * 4, "replicate")[0] for each in (image, image.flip(3))
    ]
    allowed = {
        str(each[:, i : i + 5, j : j + 6]) for each in padded for i in range(3) for j in range(3)
    }
    moved = Standardise(2).to(device)(image.expand(300, -1, -1, -1), flip=True, shift=1)
    assert set(map(str, moved)) == allowed


def test_cutout_blanks_one_square_and_draws_nothing_when_it_is_off(device):
    standardise, images = Standardise(2).to(device), torch.ones(400, 2, 5, 6, device=device)
    places = [
        (slice(max(0, i - 1), i + 2), slice(max(0, j - 1), j + 2)) for i, j in np.ndindex(5, 6)
    ]
    allowed = images[:30].clone()
    for image, place in zip(allowed, places, strict=True):
        image[:, *place] = 0
    state = torch.manual_seed(0).get_state()
    assert torch.equal(standardise(images), images)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(standardise(images, cutout=3).unique(dim=0), allowed.unique(dim=0))


def test_training_with_flips_predicts_an_image_and_its_mirror_alike(tmp_path):
    images, labels = stripes()
    for flip in False, True:
        trained(tmp_path / str(flip), images, labels, flip=flip)
        model = load(tmp_path / str(flip), "cpu")
        x = torch.randint(256, (5, 1, 8, 8), generator=torch.manual_seed(0), dtype=torch.uint8)
        both = (model.predict(each, novelty=False).probs for each in (x, x.flip(3)))
        assert torch.allclose(*both, atol=1e-3) == flip


def test_training_does_not_give_a_rare_class_up():
    images, labels = stripes(6000)
    rows = np.flatnonzero((labels < 2) | (np.arange(6000) < 6))  # two images of the third
    test, recalls = Images.of(*stripes(seed=1)), []
    for balance in None, False:
        classifier = trained(None, images[rows], labels[rows], steps=60, balance=balance)
        raw = classifier.raw_prediction(test[2::3])  # calibration brings back how rare it is
        recalls.append((raw.probs.argmax(1) == 2).double().mean())
        if balance is None:
            probs, is_rare = classifier.predict(test).probs[:, 2], test.labels == 2
            assert metrics.auroc(probs[~is_rare], probs[is_rare]) > 0.99
    assert recalls[0] > 0.9 > recalls[1]
