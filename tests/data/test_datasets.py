"""Torch datasets, and the public sets that are downloaded by name."""

import functools
import gzip
import hashlib
import http.server
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from dcgp_cuda import data, train
from dcgp_cuda.data import downloads
from dcgp_cuda.data.pixels import LazyPixels
from dcgp_cuda.errors import InputError
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training import loop
from dcgp_cuda.training.reporting import Reporter
from tests.data.test_arrays import assert_holds, cifar_bytes, idx_bytes
from tests.helpers import assert_same, small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
IMAGES, LABELS = stripes(70, shape=(3, 8, 9))
TENSORS = torch.from_numpy(IMAGES), torch.from_numpy(LABELS)


class Made(Dataset):
    def __init__(self, change=lambda image: image, count=70):
        self.change, self.count = change, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.change(IMAGES[index % 70]), int(LABELS[index % 70])


class Flowing(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


@pytest.fixture(scope="module", params=[None, 6])
def of_arrays(request):
    """Settings with that image size, and what they make of plain arrays."""
    settings = small(steps=4, validation=0.2, image_size=request.param)
    return settings, train((IMAGES, LABELS), settings=settings, device="cpu")


@pytest.mark.parametrize(
    "source",
    [
        TENSORS,
        TensorDataset(*TENSORS),
        DataLoader(TensorDataset(*TENSORS), batch_size=7, num_workers=1),
        Made(lambda image: Image.fromarray(image.transpose(1, 2, 0))),
        Made(lambda image: image.transpose(1, 2, 0)),
        Flowing(),
    ],
    ids=["tensors", "dataset", "loader", "pillow", "channels last", "iterable"],
)
def test_every_kind_of_data_trains_to_the_same_bits(tmp_path, source, of_arrays):
    settings, expected = of_arrays
    found = train(source, tmp_path, settings, device="cpu")
    for part in "model", "standardise", "task":  # pictures and arrays are described differently
        assert_same(getattr(found, part).state_dict(), getattr(expected, part).state_dict())
    predicted = found.predict(source[0] if source is TENSORS else source)
    torch.testing.assert_close(predicted, expected.predict(IMAGES), rtol=1e-4, atol=1e-5)


def test_a_stream_is_never_held_whole(tmp_path, monkeypatch):
    counts, stack = [], np.stack
    monkeypatch.setattr(np, "stack", lambda parts: (counts.append(len(parts)), stack(parts))[1])
    images = LazyPixels.array.func
    monkeypatch.setattr(
        LazyPixels, "array", property(lambda s: (counts.append(len(s)), images(s))[1])
    )
    train(Made(count=5000), tmp_path, small(steps=2, validation=0.2), device="cpu")
    assert max(counts) == 500  # those that the start looks at


@pytest.mark.parametrize("workers", [0, 1])
def test_a_random_stream_survives_a_signal_to_the_whole_job(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(loop, "_BURST_SECONDS", 1e-9)
    source = DataLoader(Made(lambda x: x + torch.rand(x.shape).numpy()), num_workers=workers)

    def signal_all(_, record):
        if record["step"] == 3:
            children = [child.pid for child in multiprocessing.active_children()]
            assert len(children) == workers
            if not os.fork():  # a scheduler is not the workers' parent
                for pid in (*children, os.getppid()):
                    os.kill(pid, signal.SIGTERM)
                os._exit(0)
            os.wait()

    settings, reporter = small(steps=9), Reporter(progress=signal_all)
    with pytest.raises(Interrupted):
        train(source, tmp_path / "a", settings, device="cpu", reporter=reporter)
    assert not multiprocessing.active_children()
    resumed = train(source, tmp_path / "a", settings, device="cpu", resume=True)
    unbroken = train(source, tmp_path / "b", settings, device="cpu")
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_what_cannot_be_followed_is_refused(tmp_path):
    train(Made(), tmp_path, small(steps=1))
    for source, cause in (
        (Made(lambda image: 255 - image), "other training data"),
        (DataLoader(Made(), sampler=range(10)), "own sampler"),
        (TensorDataset(TENSORS[0]), r"must be \(image, label\)"),
        (Made(count=0), "empty"),
    ):
        with pytest.raises(InputError, match=cause):
            train(source, tmp_path, small(steps=1), resume=True)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves files from this machine under a set's name. Gives the list of requests."""
    site, requests = tmp_path / "site", []
    site.mkdir()
    monkeypatch.setenv("DCGP_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def publish(name, contents):
        files = dict(zip(downloads.SOURCES[name].checksums, contents, strict=True))
        for file, content in files.items():
            (site / file).write_bytes(content)
        checksums = {file: hashlib.md5(content).hexdigest() for file, content in files.items()}
        source = downloads.Source(f"http://127.0.0.1:{server.server_port}/", checksums)
        monkeypatch.setitem(downloads.SOURCES, name, source)
        return requests

    yield publish
    server.shutdown()
    server.server_close()


def idx_files():
    arrays = IMAGES[:6, 0], LABELS[:6], IMAGES[6:9, 0], LABELS[6:9]
    return [gzip.compress(idx_bytes(array)) for array in arrays]


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_a_named_set_is_downloaded_once(publish, name):
    requests = publish(name, idx_files())
    assert_holds(data.training_part(name), IMAGES[:6, :1], LABELS[:6])
    assert_holds(data.test_part(name), IMAGES[6:9, :1], LABELS[6:9])
    assert len(requests) == 4


def test_cifar_is_read_from_its_archive(publish):
    images, labels = stripes(6, shape=(3, 32, 32))
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for name, rows in (
            ("data_batch_2", [2, 3]),
            ("test_batch", [4, 5]),
            ("data_batch_1", [0, 1]),
        ):
            content = cifar_bytes(images[rows], labels[rows])
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        member = tarfile.TarInfo("cifar-10-batches-bin/batches.meta.txt")
        member.size = 7
        tar.addfile(member, io.BytesIO(b"a\nb\nc\n\n"))
    publish("cifar-10", [archive.getvalue()])
    assert_holds(data.training_part("cifar-10"), images[:4], labels[:4])
    assert_holds(data.test_part("cifar-10"), images[4:], labels[4:])
    assert data.training_part("cifar-10").class_names == ("a", "b", "c")


def test_a_download_shows_its_progress_and_a_cached_one_is_quiet(publish, capsys):
    publish("cifar-10", [bytes(1_000_000)])
    downloads.fetch("cifar-10")
    lines = capsys.readouterr().err.splitlines()[-11:]
    assert lines[0] == "Downloading cifar-10-binary.tar.gz"
    assert lines[1:] == [f"{tenth / 10} of 1.0 MB" for tenth in range(1, 11)]
    downloads.fetch("cifar-10")
    assert not capsys.readouterr().err


def test_a_wrong_download_is_refused_and_not_kept(publish, tmp_path):
    publish("mnist", idx_files())
    (tmp_path / "site" / "train-images-idx3-ubyte.gz").write_text("<html>Sign in</html>")
    with pytest.raises(InputError, match=r"cannot download .*train-images.*MD5"):
        data.training_part("mnist")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_only_a_dataset_that_draws_has_the_global_generator_seeded(monkeypatch):
    before = torch.get_rng_state()
    images = data.from_dataset(Made(lambda x: x + torch.rand(x.shape).numpy()))
    first, same, other = images.read([(np.arange(4), seed) for seed in (1, 1, 2)])
    assert torch.equal(first, same)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.delattr(torch, "set_rng_state")  # which would undo the draws of other threads
    monkeypatch.delattr(torch, "default_generator")
    np.testing.assert_array_equal(data.from_dataset(Made()).images, IMAGES)


def test_python_ends_although_a_streams_workers_are_still_open():
    script = """
import numpy, torch
from torch.utils.data import DataLoader, TensorDataset
from dcgp_cuda import data
dataset = TensorDataset(torch.rand(8, 8, 8), torch.arange(8) % 2)
stream = data.from_dataset(DataLoader(dataset, num_workers=1)).read([(numpy.arange(2), 0)] * 9)
next(stream)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
