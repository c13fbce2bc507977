"""Opens and finds files, for all of the readers."""

import gzip
import lzma
import os
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from ..limits import MAX_BYTES

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}
_ARCHIVE_FAULTS = lzma.LZMAError, zlib.error, zipfile.BadZipFile, tarfile.TarError
_FAULTS = OSError, EOFError, ValueError, MemoryError, *_ARCHIVE_FAULTS
_TO_ARRAYS = "and save the arrays with np.savez(path, x=images, y=labels)"
# Formats that are not read: their names' endings, and how to convert them
_OTHER_FORMATS = {
    "DICOM": (r"dcm|dicom|ima", f"Read them with pydicom.dcmread(path).pixel_array, {_TO_ARRAYS}"),
    "NIfTI": (r"nii(\.gz)?", f"Take slices of nibabel.load(path).get_fdata(), {_TO_ARRAYS}"),
    "HDF5": (r"h5|hdf5?|he5", f"Read it with h5py.File(path), {_TO_ARRAYS}"),
    "MATLAB": (r"mat", f"Read it with scipy.io.loadmat(path), {_TO_ARRAYS}"),
    "HEIF": (r"heic|heif", "Convert them to PNG, as with pillow-heif"),
    "Parquet": (
        r"parquet|pq",
        "Convert a table with pandas.read_parquet(path).to_csv(new_path), or write out the "
        "pictures that it holds",
    ),
    "ZIP": (r"zip", "Unpack it, and give the folder"),
    "tar": (r"tar(\.\w+)?|tgz", "Unpack it, and give the folder"),
}


def _is_dicom(path: Path) -> bool:
    """Scanners often name their files with no ending, or with a dotted number."""
    if re.search(r"[a-zA-Z]", path.suffix) or not path.is_file():
        return False
    with errors_named(path), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def refuse_other_formats(paths: Iterable[Path]) -> None:
    """Raise an `InputError` that says how to convert the first file of another format."""
    for path in paths:
        name = "a.dcm" if _is_dicom(path) else path.name.lower()
        for kind, (endings, advice) in _OTHER_FORMATS.items():
            if re.search(rf"\.({endings})$", name):
                raise InputError(f"{path} is in the {kind} format, which is not read. {advice}.")


@contextmanager
def errors_named(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into an `InputError` that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise InputError(
            f"cannot read {path}: its text is not all {error.encoding}, as in {near!r}. Save it "
            "as UTF-8."
        ) from error
    except _FAULTS as error:
        raise InputError(f"cannot read {path}: {error}") from error


def text_of(path: str | Path) -> str:
    """Give one spelling of a file's name, whichever system wrote it."""
    return unicodedata.normalize("NFC", os.fsencode(path).decode(errors="backslashreplace"))


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading, and decompress it if its name ends in .gz or .xz."""
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def find(folder: Path, pattern: str) -> list[Path]:
    """List the files whose whole name matches, in any case, plain or compressed, once each."""
    paths: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        match = re.fullmatch(rf"(?!\.)({pattern})(\.gz|\.xz)?", path.name.lower())
        if match and path.is_file():
            paths.setdefault(match[1].replace(".", "-"), path)
    return list(paths.values())


def check_size(promised: int) -> None:
    """Refuse an array whose header promises more bytes than the limit."""
    if promised > MAX_BYTES:
        raise InputError(f"its header promises {promised:,} bytes, and the limit is {MAX_BYTES:,}")
