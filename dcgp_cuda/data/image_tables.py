"""Reads a table with a row for each picture file or for each signal, and columns of labels."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ..errors import InputError
from . import csv_file, decimals, folders, picture_lists, signals
from .files import errors_named, refuse_other_formats, text_of
from .hashes import content_hashes
from .images import Images, from_arrays
from .labels import Labels, as_labels, listed
from .parts import Part, Parts, Reading, part_named
from .pixels import PixelSpec
from .tables import COUNTER

_TABLE = re.compile(r"[^.~].*\.((csv|tsv)(\.gz|\.xz)?|xlsx|xlsm)", re.IGNORECASE)
_NUMBER_LIKE = r"\W{0,2}\d[\d.,'’\s]*([eE][-+]?\d+)?\s*\S{0,4}"  # also with a unit, or thousands
_NO_NUMBER = r"(?i)|-|\?|#?n/?a|nan|null"  # what stands for an unknown value among numbers
_FORMULA_ERROR = r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)"
_OWN_APOSTROPHE = re.compile(r"'\s*[=+\-@]")  # as `dcgp predict` guards what looks like a formula
_OWN_SEPARATOR, _OTHER_SEPARATORS = "|", ";,/+ "  # of several labels in one cell
_NUMBER_IN_A_NAME = re.compile(r"(?:^-)?\d+(?:[.,]\d+)?(?:[eE][-+]\d+)?")
_MAX_NAMED = 5  # rows, in a message

Steps = tuple[str, ...]  # the folders and the name in a path


def is_table(path: Path) -> bool:
    """Say whether a file is named as a CSV file or a workbook is."""
    return bool(_TABLE.fullmatch(path.name)) and path.is_file()


def _refuse(cells: Any, fault: str) -> None:
    """`cells` is the part of a column that has the fault, whose {} becomes their places."""
    if len(cells):
        shown = ", ".join(f"{text!r} in line {line}" for line, text in cells[:_MAX_NAMED].items())
        more = f" and {len(cells) - _MAX_NAMED:,} more" * (len(cells) > _MAX_NAMED)
        raise InputError(fault.format(shown + more))


# The pictures


def _steps(name: str | Path) -> Steps:
    return PurePosixPath(text_of(name).casefold().replace("\\", "/")).parts


class _PictureIndex:
    """Finds the pictures in and under a table's folder by the names that the table has for them."""

    def __init__(self, table: Path) -> None:
        self.root, self.part = table.parent, part_named(table.name)
        self.above = _steps(self.root.absolute())

    def _files(self) -> list[Path]:
        """For test.csv, those in test/ or else in no other part's folder; and so for train.csv."""
        parts = {path.name: part_named(path.name) for path in self.root.iterdir() if path.is_dir()}
        if self.part and (own := [name for name, part in parts.items() if part == self.part]):
            return [path for name in own for path in folders.files_under(self.root / name)]
        # A validation table is often cut from the training one, and shares its pictures.
        others = {name for name, part in parts.items() if part and self.part in ("train", "test")}
        depth = len(self.root.parts)
        return [path for path in folders.files_under(self.root) if path.parts[depth] not in others]

    @functools.cached_property
    def _by_ending(self) -> dict[Steps, list[tuple[Path, bool]]]:
        """From the last steps of a path to its pictures, and whether those are all of its steps."""
        index = defaultdict(list)
        for path in filter(folders.is_picture, self._files()):
            relative = path.relative_to(self.root)
            for steps in _steps(relative), _steps(relative.with_suffix("")):
                for start in range(len(steps)):
                    index[steps[start:]].append((path, start == 0))
        return index

    def called(self, name: str) -> list[Path]:
        """Give the pictures that fit a name, which may lack its first folders or its suffix.

        Folders that it has must be the picture's own, except that an absolute path may begin with
        those of another machine.
        """
        if folders.is_picture(path := self.root / name) and path.is_file():
            return [path]
        steps = _steps(name)
        if fits := self._by_ending.get(steps):
            return [path for path, _ in fits]
        is_absolute = bool(re.match(r"[/\\]|\w:", name))
        for cut in range(1, len(steps)):
            shares_a_folder = cut < len(steps) - 1 or steps[cut - 1] == self.above[-1]
            if steps[:cut] == self.above[-cut:] or (is_absolute and shares_a_folder):
                fits = self._by_ending.get(steps[cut:], [])
                if paths := [path for path, is_whole in fits if is_whole]:
                    return paths
        return []


def _column_of_files(cells: Any, places: list[int], index: _PictureIndex) -> int | None:
    """The one among `places` whose cells end as pictures do, or else are the names of some."""

    def mostly(test: Callable[[str], Any], place: int) -> bool:
        some = set(cells.iloc[:200, place])
        return 2 * sum(bool(test(name)) for name in some) > len(some - {""}) > 0

    columns = [i for i in places if mostly(lambda name: folders.is_picture(Path(name)), i)]
    unique = (i for i in places if cells.columns[i] and 2 * cells.iloc[:, i].nunique() > len(cells))
    columns = columns or [i for i in unique if mostly(index.called, i)]
    if len(columns) > 1:
        names = " or ".join(repr(cells.columns[i]) for i in columns)
        raise InputError(f"which column names the pictures: {names}? Give it as --files COLUMN.")
    return columns[0] if columns else None


def _paths(names: Any, index: _PictureIndex, once: bool) -> list[Path]:
    fits = names.map(index.called)
    absent = names[fits.map(len) == 0]
    refuse_other_formats(map(Path, absent[:1]))
    _refuse(absent, "there is no picture in or under its folder for {}")
    _refuse(names[fits.map(len) > 1], "several pictures fit {}. Give their folders and endings.")
    paths = fits.str[0]
    if once:
        _refuse(names[paths.duplicated(keep=False)], "it repeats {}. Give each picture one row.")
    return paths.tolist()


# The labels


def _numbers(cells: Any, separator: str, advice: str) -> np.ndarray:
    """(N, columns) float64, with NaN where a cell is blank or says that it has no value."""
    texts = cells.to_numpy()
    words = [text for text in set(texts.flat) if re.fullmatch(_NO_NUMBER, text)]
    unknown = cells.isin(words).to_numpy()
    values = decimals.numbers(cells.mask(unknown, "0"), advice)
    marks = decimals.DecimalMarks(separator)
    marks.observe(cells.mask(unknown, ""))
    marks.check()
    return np.where(unknown, np.nan, values)


def _split(text: str, separator: str) -> list[str]:
    return [label.strip() for label in text.split(separator) if label.strip()]


def _looks_like_lists(texts: set[str], separator: str, table_separator: str) -> bool:
    """Whether most cells with this separator are made of labels that other cells have too."""
    if separator == "+" and not np.isnan([*map(decimals.number, texts)]).any():  # as in 1e+03
        return False
    lists = {text: _split(text, separator) for text in texts}
    counts = Counter(label for labels in lists.values() for label in set(labels))
    long = [labels for labels in lists.values() if len(labels) > 1]
    are_numbers = separator == "," and all(re.fullmatch(r"[-\d,\s]+", text) for text in texts)
    if are_numbers and table_separator != ",":  # where decimal commas are usual
        pairs = (labels for labels in long if len(labels) == 2 and "".join(labels).isdigit())
        if len(long) == len(lists) or any(int(first) >= int(second) for first, second in pairs):
            return False
    return 2 * sum(all(counts[label] > 1 for label in labels) for labels in long) > len(long)


def _label_separator(column: Any, table_separator: str, reading: Reading) -> str | None:
    """What stands between several labels in this column's cells, if they hold several."""
    if reading.label_separator or reading.numeric is False:
        return reading.label_separator
    texts = set(column) - {""}
    are_known = texts <= set(reading.label_names) and (texts or len(reading.label_names) > 1)
    if are_known or any(_OWN_SEPARATOR in text for text in texts):
        return _OWN_SEPARATOR
    for separator in _OTHER_SEPARATORS if reading.numeric is None else "":
        if _looks_like_lists(texts, separator, table_separator):
            cells = column[column.str.contains(separator, regex=False)]
            raise InputError(
                f"is {cells.iloc[0]!r} in line {cells.index[0]} several labels? If so, give "
                f"--label-separator {separator!r}, or label_separator= in Python. If it is one "
                "class or one number, give --likelihood softmax or gaussian."
            )
    return None


def _several_labels(column: Any, separator: str, reading: Reading) -> Labels:
    """A column of 0 and 1 for each label. A blank cell has none of them."""
    rows = [{text_of(label) for label in _split(text, separator)} for text in column]
    if not (names := list(dict.fromkeys([*reading.label_names, *sorted(set().union(*rows))]))):
        raise InputError("every label is missing")
    values = np.array([[name in row for name in names] for row in rows], np.float64)
    return Labels(values, tuple(names), np.ones(len(rows), bool))


def _are_numbers(column: Any, numeric: bool | None) -> bool:
    values = column[~column.str.fullmatch(_NO_NUMBER)]
    if numeric is None:
        return values.str.fullmatch(_NUMBER_LIKE).mean() > 0.5
    return numeric or (len(values) > 0 and values.str.fullmatch(r"-?\d+([.,]0+)?").all())


def _with_labels(data: Images, cells: Any, table_separator: str, reading: Reading) -> Images:
    """One column has classes, several labels in a cell, or numbers. Several have numbers."""
    column, advice = cells.iloc[:, 0], "Mend such cells, or leave them blank."
    if cells.shape[1] == 1:
        _refuse(column[column.str.fullmatch(_FORMULA_ERROR)], f"a formula failed: {{}}. {advice}")
        if separator := _label_separator(column, table_separator, reading):
            labels = _several_labels(column, separator, reading)
            own = replace(data.reading, label_separator=separator, label_names=labels.columns)
            note = (
                f"Each cell of {column.name!r} is read as several labels with {separator!r} "
                "between them, and a blank one as none"
            )
            data = replace(data.with_labels(labels), reading=own)
            return data if reading.label_separator else data.noting(note)
        if not _are_numbers(column, reading.numeric):
            classes = column.map(text_of).mask(column == "#N/A", "")
            for text in sorted(
                set(classes[classes.str.fullmatch(_NO_NUMBER)]) - {"", "nan", "NaN"}
            ):
                data = data.noting(
                    f"{text!r} is read as a class. For an unknown one, leave a blank."
                )
            return data.with_labels(as_labels(classes, len(cells)))
        advice += " For classes, give --likelihood softmax; for several labels, --label-separator."
    values = type(cells)(_numbers(cells, table_separator, advice), columns=cells.columns)
    data = data.with_labels(as_labels(values, len(cells)))
    if not data.numeric and len(data.columns) > 1:  # the rows are one-hot
        return replace(data, labels=np.array(data.columns)[data.classes()])
    return data


def _only_other_column(cells: Any, taken: list[int]) -> int:
    others = [i for i, name in enumerate(cells.columns) if name and i not in taken]
    if len(others) != 1:
        names = listed([*cells.columns[others]]) or "it has no others"
        raise InputError(f"give --target COLUMN for each column to predict: {names}")
    return others[0]


# The signals


def _numbered_columns(cells: Any, places: list[int]) -> list[int]:
    """The longest series of names such as t0, t1, … or 400.5, 401, …, in the numbers' order."""
    series = defaultdict(list)
    for place in places:
        name = cells.columns[place]
        if numbers := [*map(decimals.number, _NUMBER_IN_A_NAME.findall(name))]:
            series[_NUMBER_IN_A_NAME.sub("", name)].append((numbers, place))
    longest = max(series.values(), key=len, default=[])
    return [place for _, place in sorted(longest)] if len(longest) >= signals.MIN_SAMPLES else []


def _columns_of_numbers(cells: Any, places: list[int]) -> list[int]:
    """Those among `places` that mostly hold numbers, and do not count the rows."""
    named = (i for i in places if cells.columns[i])
    uncounted = (i for i in named if not COUNTER.fullmatch(csv_file.key(cells.columns[i])))
    return [i for i in uncounted if _are_numbers(cells.iloc[:200, i], None)]


def _signals(
    cells: Any, header: csv_file.Header, spec: PixelSpec | None, reading: Reading
) -> Images:
    values = _numbers(cells, header.separator, "Mend such cells.")
    padded = signals.filled(values[:, None, None])
    if (gaps := np.argwhere(np.isnan(padded[:, 0, 0]))).size:
        raise InputError(
            f"{decimals.place(cells, *gaps[0])}. A signal may end early, but fill in its gaps."
        )
    if reading.asks and not reading.keep_outliers and (stray := signals.find_stray(padded)):
        raise InputError(f"{decimals.place(cells, stray[0], stray[2])}, {signals.STRAY_ADVICE}")
    data = from_arrays(values, None, spec, str(header.path), "NL")
    return replace(data, hashes=content_hashes(data.images))


def _header(path: Path, wanted: list[str]) -> csv_file.Header:
    """A table of signals may have a header of numbers alone or, as UCR's files do, none at all."""
    if any(re.search(r"\D", name) for name in wanted):
        return csv_file.Header.find(path, wanted)
    first = csv_file.Header.first_row(path)
    cells = [name for name in first.names[1:] if not re.fullmatch(_NO_NUMBER, name)]
    values = np.array([decimals.number(cell) for cell in cells])
    numbers = values[~np.isnan(values)]
    # Times and wavelengths only rise or only fall, and a signal does not.
    is_axis = (np.diff(numbers) > 0).all() or (np.diff(numbers) < 0).all()
    if is_axis and len(numbers) >= signals.MIN_SAMPLES - 1:
        return first
    is_signal = not is_axis and 2 * len(numbers) > len(values)
    if is_signal and (numbered := first.numbered()).width >= signals.MIN_SAMPLES:
        return numbered
    return csv_file.Header.find(path, wanted)


def _can_be_classes(column: Any) -> bool:
    return _are_numbers(column, False) or not _are_numbers(column, None)


def _has_labels(cells: Any, spec: PixelSpec | None, reading: Reading) -> bool:
    """Whether a table without a header has them. Its width tells, if the length is fixed."""
    if spec and not spec.pads:
        return cells.shape[1] != spec.shape[2]
    is_first_and_a_class = reading.target in ((), ("1",)) and not reading.label_names
    return not is_first_and_a_class or _can_be_classes(cells.iloc[:, 0])


def _target_without_header(cells: Any, path: Path) -> tuple[int, str]:
    """The first column, if it can hold classes, and a note about that guess."""
    if not _can_be_classes(cells.iloc[:, 0]):
        raise InputError(
            "it has no header, and its first column holds no classes. Give the number of the "
            f"column to predict, as --target 1 or --target {cells.shape[1]}."
        )
    return 0, f"{text_of(path)} has no header, so its first column is read as the label"


# The whole table


def _present(names: tuple[str | None, ...], header: csv_file.Header) -> list[str]:
    keys = {*map(csv_file.key, header.names)}
    return [name for name in names if name and csv_file.key(name) in keys]


def _images(
    cells: Any,
    header: csv_file.Header,
    taken: list[int],
    spec: PixelSpec | None,
    reading: Reading,
    labelled: bool,
) -> tuple[Images, list[int]]:
    """The pictures or the signals in the columns that are not taken, and their columns."""
    index = _PictureIndex(header.path)
    others = [i for i in range(cells.shape[1]) if i not in taken]
    samples = _numbered_columns(cells, others)
    if reading.files:
        files: int | None = csv_file.places([reading.files], header.names)[0]
    else:
        files = _column_of_files(cells, sorted(set(others) - set(samples)), index)
    if files is not None:
        paths = _paths(names := cells.iloc[:, files], index, once=labelled)
        data = picture_lists.read(paths, spec, str(header.path), hashed=labelled)
        return replace(data, names=names.to_numpy(str)), [files]
    if len(samples := samples or _columns_of_numbers(cells, others)) < signals.MIN_SAMPLES:
        refuse_other_formats(map(Path, cells.iloc[0, others]))
        raise InputError(
            f"none of its columns names pictures in or under {index.root}, and a signal needs at "
            f"least {signals.MIN_SAMPLES} columns. For a table of numbers, use `dcgp regress`."
        )
    data = _signals(cells.iloc[:, samples], header, spec, reading)
    if spec is None:
        first, last = cells.columns[[samples[0], samples[-1]]]
        unused = [name for name in cells.columns[sorted(set(others) - set(samples))] if name]
        data = data.noting(
            f"Each row is read as a signal, from the column {first!r} to {last!r}"
            + f". Not among its samples: {listed(unused)}" * bool(unused)
        )
    return data, samples


def _cells(header: csv_file.Header) -> Any:
    cells = header.cells()
    with errors_named(header.path):
        if any(folders.is_picture(Path(name)) for name in header.names):
            raise InputError(f"line {header.line} names a picture, and must name the columns")
    if not header.has_names:  # a separator at the end of each line begins no column
        cells = cells.iloc[:, : cells.to_numpy(bool).any(0).nonzero()[0][-1] + 1]
    return cells.map(lambda text: text[1:] if _OWN_APOSTROPHE.match(text) else text)


def _read_unlabelled(path: Path, spec: PixelSpec | None, reading: Reading) -> Images:
    header = _header(path, [*filter(None, [reading.files])])
    cells = _cells(header)
    with errors_named(path):
        taken = _present((*reading.target, reading.inherited_group), header)
        notes = []
        if not header.has_names:
            taken = (taken or ["1"]) if _has_labels(cells, spec, reading) else []
            notes = [f"Column {name} of {text_of(path)} is taken for its labels" for name in taken]
        places = csv_file.places(taken, [*cells.columns])
        return _images(cells, header, places, spec, reading, labelled=False)[0].noting(*notes)


def _read_labelled(path: Path, spec: PixelSpec | None, reading: Reading) -> Images:
    header = _header(path, [*filter(None, (*reading.target, reading.files, reading.group))])
    cells, notes = _cells(header), []
    with errors_named(path):
        group = [reading.group] if reading.group else _present((reading.inherited_group,), header)
        if reading.inherited_group and not group:
            notes.append(
                f"{text_of(path)} has no column {reading.inherited_group!r}, so its images may "
                "be in groups that the model was trained on"
            )
        groups = csv_file.places(group, [*cells.columns])
        targets = csv_file.places(reading.target, [*cells.columns])
        if len(set(targets)) < len(targets):
            raise InputError(f"a column is named twice among {', '.join(reading.target)}")
        if not targets and not header.has_names:
            target, note = _target_without_header(cells, path)
            targets, notes = [target], [*notes, note]
        data, used = _images(cells, header, targets + groups, spec, reading, labelled=True)
        targets = targets or [_only_other_column(cells, used + groups)]
        own = Reading(tuple(cells.columns[targets]), reading.files, group[0] if group else None)
        data = replace(data.noting(*notes), reading=own)
        if groups:
            column = cells.iloc[:, groups[0]]
            _refuse(column[column.str.fullmatch(f"|#N/A|{_FORMULA_ERROR}")], "it has no group: {}")
            data = replace(data, groups=column.to_numpy(str))
        return _with_labels(data, cells.iloc[:, targets], header.separator, reading)


def _count(path: Path, reading: Reading) -> int:
    """Of the rows with a label. A test table may lack the targets, or have them blank."""
    header = _header(path, [])
    if len(targets := _present(reading.target, header)) < len(reading.target):
        return 0
    cells = header.cells()
    if targets and not cells.iloc[:, csv_file.places(targets, header.names)].to_numpy(bool).any():
        return 0
    return len(cells)


def _holds_predictions(path: Path) -> bool:
    names = csv_file.Header.find(path, []).names
    return names[-1] in ("unfamiliar", "mutual_information") or names[-1].endswith("upper_95")


def _tables_in(folder: Path, reading: Reading) -> dict[str, Path]:
    """By their parts. Without a target, only tables named for parts, beside no pictures, count."""
    inside = sorted(filter(is_table, folder.iterdir()))
    named = [path for path in inside if part_named(path.name)]
    if not reading.target and (not named or folders.has_pictures(folder)):
        return {}
    inside = [path for path in inside if not _holds_predictions(path)]
    tables: dict[str, Path] = {}
    for path in [path for path in inside if path in named] or inside:
        if (other := tables.setdefault(part_named(path.name) or "train", path)) != path:
            raise InputError(f"{folder} has both {other.name} and {path.name}. Give one as DATA.")
    return tables


def parts(source: Path, reading: Reading, labelled: bool = True) -> Parts:
    """Find the parts of a table, or of a folder that has one, or train.csv, test.csv, …

    Args:
        source: The table or the folder.
        reading: The user's options.
        labelled: Whether the parts are to be read with their labels.

    Returns:
        The parts, or none if the source is something else.
    """
    tables = _tables_in(source, reading) if source.is_dir() else {}
    read = _read_labelled if labelled else _read_unlabelled
    return {
        part: Part(
            functools.partial(read, path),
            functools.partial(_count, path, reading) if part != "train" else lambda: 1,
        )
        for part, path in ({"train": source} if is_table(source) else tables).items()
    }
