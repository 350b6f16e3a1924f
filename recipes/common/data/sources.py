"""From what the user named (file, folder, glob or hub data set) to rows."""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher import console
from launcher.errors import UserError, first_line, optional_import
from launcher.storage import file_digest
from recipes.common.data.json_rows import json_rows, too_long
from recipes.common.data.rows import Row
from recipes.common.data.tables import Known, csv_rows, xlsx_rows
from recipes.common.data.text_files import open_text

ROW_SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet")
SPLITS = {"train": r"train[._-]", "validation": r"(validation|valid|val|dev|eval)[._-]", "test": r"test[._-]"}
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

    def fingerprint(self) -> str:
        return file_digest(self.path) + suffix_of(self.path)

    def rows(self, known: Known, encoding: str | None, limit: int) -> Iterator[Row]:
        suffix = suffix_of(self.path)
        if suffix == ".parquet":
            yield from _numbered(self._parquet_records(), self.name, limit)
        elif suffix == ".xlsx":
            yield from xlsx_rows(self.path, known, limit)
        elif suffix in (".xls", ".ods", ".numbers"):
            raise UserError(f"Cannot read {self.path}. Save it as xlsx or CSV.")
        else:
            with open_text(self.path, encoding) as file:
                start = file.tell()
                is_json = "json" in suffix or (not self.has_rows and file.read(4096).lstrip()[:1] in ("{", "["))
                file.seek(start)
                yield from json_rows(file, self.name, limit) if is_json else csv_rows(file, self.name, known, limit)

    def _parquet_records(self) -> Iterator[dict[str, Any]]:
        import pyarrow
        import pyarrow.parquet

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
        datasets = optional_import("datasets", "datasets")
        parts = DATA_SET.fullmatch(self.name)
        assert parts
        path, folder, split = parts["name"], None, parts["split"] or self.default_split
        if not Path(path).exists() and path.count("/") > 1:
            owner, repository, folder = path.split("/", 2)
            path = f"{owner}/{repository}"
        try:
            if not _is_saved_data_set(Path(path)):
                return datasets.load_dataset(path, parts["subset"], data_dir=folder, split=split)
            saved = datasets.load_from_disk(path)
            return saved[split] if isinstance(saved, dict) else saved
        except Exception as error:  # it raises a dozen unrelated types
            raise UserError(
                f"{self.name} is no file or folder here, and loading it as a data set failed: {first_line(error)}\n"
                "Check the path. A hub data set is owner/name:subset@split; a private one needs `hf auth login`."
            ) from error

    def fingerprint(self) -> str:
        return str(self.table._fingerprint)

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


def find_sources(names: Sequence[str], split: str = "train", suffixes: Sequence[str] = ROW_SUFFIXES) -> list[Source]:
    """A folder gives its files that have one of the suffixes, and says which it leaves out."""
    sources: list[Source] = []
    for name in names:
        path, parts = Path(name), DATA_SET.fullmatch(name)
        if path.is_file():
            sources.append(File(path))
        elif path.is_dir() and not _is_saved_data_set(path):
            sources += _of_split(_folder_files(path, suffixes), split)
        elif matches := [Path(match) for match in sorted(glob.glob(name, recursive=True)) if Path(match).is_file()]:
            sources += map(File, matches)
        elif parts and (Path(parts["name"]).is_dir() or _may_be_on_hub(parts["name"], suffixes)):
            sources.append(DataSet(name, split))
        else:
            raise UserError(f"There is no file or folder {name} (looking from {Path.cwd()}). Check the path.")
    return list(dict.fromkeys(sources))


def check_not_input(sources: Sequence[Source], *outputs: Path | None) -> None:
    for output in filter(None, outputs):
        if output.exists() and any(isinstance(source, File) and source.path.samefile(output) for source in sources):
            raise UserError(f"--output would replace {output}, which is the input file or one of them. Name another.")


def _may_be_on_hub(name: str, suffixes: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"\w[\w.\-]*(/[\w.\-]+)+", name)) and suffix_of(Path(name)) not in suffixes


def _of_split(files: list[File], split: str) -> list[File]:
    """A folder with train.jsonl and test.jsonl is a data set with splits, and its test rows must not be trained on."""
    splits = [
        next(
            (name for name, pattern in SPLITS.items() if file.has_rows and re.match(pattern, file.path.name.lower())),
            None,
        )
        for file in files
    ]
    if split not in splits:
        return files
    if others := [file.path.name for file, name in zip(files, splits, strict=True) if name not in (split, None)]:
        console.say(f"Left out of the {split} data, as other splits: {', '.join(others[:5])}")
    return [file for file, name in zip(files, splits, strict=True) if name in (split, None)]


def _folder_files(folder: Path, suffixes: Sequence[str]) -> list[File]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]
    if others := [path.name for path in files if suffix_of(path) not in suffixes]:
        console.say(f"Left out {len(others)} file(s) of other types in {folder}: {', '.join(others[:5])}")
    if len(others) == len(files):
        raise UserError(f"{folder} holds no file ending in {', '.join(filter(None, suffixes))}. Name the files.")
    return [File(path) for path in files if suffix_of(path) in suffixes]
