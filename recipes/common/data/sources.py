"""From what the user named (file, folder, glob or hub data set) to rows."""

import csv
import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes
lazy import datasets
lazy import pyarrow
lazy import pyarrow.parquet

from launcher import console, private_apis
from launcher.errors import UserError, first_line
from launcher.storage import digest, file_digest
from recipes.common.data.json_rows import json_rows, too_long
from recipes.common.data.rows import Row
from recipes.common.data.splits import choose_split, split_of
from recipes.common.data.tables import Known, csv_rows, xlsx_rows

ROW_SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet")
SAMPLE_BYTES = 2**24
ENCODING_FIX = "Name its encoding, as in --data.encoding shift_jis, or save it as UTF-8."
DATA_SET = re.compile(r"(?P<name>[^:@]+)(:(?P<subset>[^:@]+))?(@(?P<split>.+))?")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class File:
    path: Path

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def has_rows(self) -> bool:
        return suffix_of(self.path) in ROW_SUFFIXES

    @cached_property
    def fingerprint(self) -> str:
        return file_digest(self.path) + suffix_of(self.path)

    def _open(self, mode: str, encoding: str | None = None) -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, mode, encoding=encoding)

    @cached_property
    def encoding(self) -> str:
        with self._open("rb") as file:
            sample = file.read(SAMPLE_BYTES)
        if len(sample) == SAMPLE_BYTES:  # end at a space, on an even byte, so that no character is cut
            sample = sample[: (sample.rfind(b" ") + 1) // 2 * 2]
        if b"\0" not in sample and sample.decode(errors="ignore").encode() == sample:
            return "utf_8"  # the library would rank Windows-1252 above it for a lone € among ASCII
        match = from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False).best()
        if match is None:
            raise UserError(f"{self.path} is binary, or not UTF-8, UTF-16 or Windows-1252 text. {ENCODING_FIX}")
        return match.encoding

    @contextmanager
    def open(self, encoding: str | None) -> Iterator[IO[str]]:
        """The file's text with plain newlines. Faults met while it is read become errors that name the file."""
        try:
            with self._open("rt", encoding := encoding or self.encoding) as text:
                if text.read(1) != "\ufeff":
                    text.seek(0)
                yield text
        except UnicodeError as error:
            raise UserError(f"{self.path} is not {encoding} text throughout ({error}). {ENCODING_FIX}") from error
        except (gzip.BadGzipFile, EOFError, zlib.error, csv.Error) as error:
            raise UserError(f"{self.path} is damaged or cut off ({error}). Save or download it again.") from error

    def rows(self, known: Known, encoding: str | None, limit: int) -> Iterator[Row]:
        suffix = suffix_of(self.path)
        if suffix == ".parquet":
            yield from _numbered(self._parquet_records(), self.name, limit)
        elif suffix == ".xlsx":
            yield from xlsx_rows(self.path, known, limit)
        elif suffix in (".xls", ".ods", ".numbers"):
            raise UserError(f"Cannot read {self.path}. Save it as xlsx or CSV.")
        else:
            with self.open(encoding) as file:
                start = file.tell()
                is_json = "json" in suffix or (not self.has_rows and file.read(4096).lstrip()[:1] in ("{", "["))
                file.seek(start)
                yield from json_rows(file, self.name, limit) if is_json else csv_rows(file, self.name, known, limit)

    def _parquet_records(self) -> Iterator[dict[str, Any]]:
        try:
            for batch in pyarrow.parquet.ParquetFile(self.path).iter_batches(256):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {self.path} as Parquet ({first_line(error)}). Save it again.") from error


@dataclass(frozen=True)
class DataSet:
    """owner/name[/folder][:subset][@split] on the hub, or a folder that the datasets library wrote."""

    name: str
    default_split: str
    has_rows = True

    @cached_property
    def table(self) -> Any:
        parts = DATA_SET.fullmatch(self.name)
        assert parts
        path, folder, split = parts["name"], None, parts["split"] or self.default_split
        if not Path(path).exists() and path.count("/") > 1:
            owner, repository, folder = path.split("/", 2)
            path = f"{owner}/{repository}"
        try:
            if not _is_saved_data_set(Path(path)):
                with private_apis.datasets_without_space_check():
                    return datasets.load_dataset(path, parts["subset"], data_dir=folder, split=split)
            saved = datasets.load_from_disk(path)
            return saved[split] if isinstance(saved, dict) else saved
        except Exception as error:  # it raises a dozen unrelated types
            raise UserError(
                f"{self.name} is no file or folder here, and loading it as a data set failed: {first_line(error)}\n"
                "Check the path. A hub data set is owner/name:subset@split; a private one needs `hf auth login`."
            ) from error

    @cached_property
    def fingerprint(self) -> str:
        """A saved folder keeps its version when other rows are saved over it, so its files are read."""
        if not os.path.isdir(self.name.partition("@")[0]):
            return private_apis.data_set_version(self.table)
        return digest([file_digest(Path(part["filename"])) for part in self.table.cache_files], len(self.table))

    def rows(self, known: Known, encoding: str | None, limit: int) -> Iterator[Row]:
        return _numbered(self.table, self.name, limit)


Source = File | DataSet


def _size(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], int) else sum(map(_size, value))
    return len(value) if isinstance(value, str) else 1


def _numbered(records: Iterable[dict[str, Any]], name: str, limit: int) -> Iterator[Row]:
    for number, values in enumerate(records, 1):
        yield Row(name, number, values) if _size(values) <= limit else Row(name, number, problem=too_long(limit))


def _is_saved_data_set(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or any(path.glob("data-*.arrow"))


def find_sources(
    names: Sequence[str], split: str | None = "train", suffixes: Sequence[str] = ROW_SUFFIXES
) -> list[Source]:
    """A folder gives its files that have one of the suffixes, and says which it leaves out.

    A folder or glob gives only the files of the split, if one is asked for.
    """
    sources: list[Source] = []
    for name in names:
        path, parts = Path(name), DATA_SET.fullmatch(name)
        if path.is_file():
            sources.append(File(path))
        elif path.is_dir() and not _is_saved_data_set(path):
            sources += _of_split(_in_folder(path, suffixes), split, name)
        elif matches := [Path(match) for match in sorted(glob.glob(name, recursive=True)) if Path(match).is_file()]:
            sources += _of_split(matches, split, name)
        elif parts and (Path(parts["name"]).is_dir() or _may_be_on_hub(parts["name"], suffixes)):
            sources.append(DataSet(name, split or "train"))
        else:
            raise UserError(f"There is no file or folder {name} (looking from {Path.cwd()}). Check the path.")
    return list(dict.fromkeys(sources))


def is_table(source: Source) -> bool:
    """Whether its cells are flat, so that a list can only stand in one as JSON."""
    return isinstance(source, File) and not re.search("json|parquet", suffix_of(source.path))


def content_digest(sources: Sequence[Source] | str) -> str:
    """A string is the text itself."""
    return digest(sources if isinstance(sources, str) else [source.fingerprint for source in sources])


def check_not_input(sources: Sequence[Source], *outputs: Path | None) -> None:
    for output in filter(None, outputs):
        if output.is_dir():
            raise UserError(f"--output {output} is a folder. Name a file.")
        if output.exists() and any(isinstance(source, File) and source.path.samefile(output) for source in sources):
            raise UserError(f"--output would replace {output}, which is the input file or one of them. Name another.")


def _may_be_on_hub(name: str, suffixes: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"\w[\w.\-]*(/[\w.\-]+)+", name)) and suffix_of(Path(name)) not in suffixes


def _in_folder(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    found: list[Path] = []
    others: list[Path] = []
    for parent, folders, names in folder.walk():
        folders[:] = [name for name in folders if not name.startswith(".")]
        if _is_saved_data_set(parent):
            found.append(parent)
            folders[:], names = [], []
        for path in (parent / name for name in names if not name.startswith((".", "~$"))):
            (found if suffix_of(path) in suffixes and path.is_file() else others).append(path)
    if others:
        listed = ", ".join(path.name for path in sorted(others)[:5])
        console.say(f"Left out {len(others)} file(s) of other types in {folder}: {listed}")
    if not found:
        raise UserError(f"{folder} holds no file ending in {', '.join(filter(None, suffixes))}. Name the files.")
    return sorted(found)


def _of_split(paths: list[Path], split: str | None, name: str) -> list[Source]:
    sources = [File(path) if path.is_file() else DataSet(str(path), split or "train") for path in paths]
    shared = os.path.commonpath([path.parent for path in paths])
    splits = {s: split_of(path.relative_to(shared), s.has_rows) for s, path in zip(sources, paths, strict=True)}
    return choose_split(splits, split, name) if split else sources


def unusual_encodings(sources: Iterable[Source], given: str | None) -> dict[str, str]:
    """The files that were found not to be UTF-8, and what they were read as."""
    files = [s for s in sources if isinstance(s, File) and not given and suffix_of(s.path) not in (".parquet", ".xlsx")]
    return {file.name: file.encoding for file in files if file.encoding != "utf_8"}
