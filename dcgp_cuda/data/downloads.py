"""Public data sets by name. Each is downloaded once, and checked against its published MD5."""

from pathlib import Path
from typing import NamedTuple

from ..errors import InputError


class Source(NamedTuple):
    url: str
    checksums: dict[str, str]


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Source(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar-10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
}


def fetch(name: str) -> Path:
    """The folder that holds the set, under $DCGP_DATA or else in the user's cache."""
    import pooch  # slow to import

    url, checksums = SOURCES[name]
    registry = {file: f"md5:{checksum}" for file, checksum in checksums.items()}
    cache = pooch.create(pooch.os_cache("dcgp_cuda"), url, env="DCGP_DATA").abspath / name
    files = pooch.create(cache, url, registry=registry)
    try:
        for file in checksums:
            files.fetch(file)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot download {url}{file}: {error} Without a network, put that file in {cache}."
        ) from error
    return cache
