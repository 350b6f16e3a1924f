"""Prepared examples: a view of the cached arrays. An example has texts, and a text has reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from launcher.settings.base import without_folders
from recipes.common.data.arrays import Arrays, offsets, ranges
from recipes.common.data.rows import SkippedRow
from recipes.common.data.sources import Source
from recipes.common.feedback.reading import FeedbackFacts
from recipes.common.feedback.records import Kind
from recipes.common.packing.trees import related_groups

COLUMNS: frozendict[str, DTypeLike] = frozendict(
    tokens=np.int32,
    labels=np.float32,
    **dict.fromkeys(("reads", "answer_length"), np.int32),  # per read
    **dict.fromkeys(("length", "full_length", "read_count"), np.int32),  # per text
    **dict.fromkeys(("token_hash", "content_hash"), np.uint64),
    **dict.fromkeys(("kind", "text_count", "label_count", "cost", "subset", "source", "line"), np.int32),  # per example
    record=np.int32,  # its place among all that the reader gave, which no tokenizer changes
    weight=np.float32,
    **dict.fromkeys(("row_hash", "partner"), np.uint64),
    openings=np.uint64,  # several per example
    signature=np.uint16,
)


@dataclass(frozen=True)
class Examples:
    arrays: Arrays[FeedbackFacts]
    source_names: list[str]
    starts: dict[str, np.ndarray]
    members: np.ndarray  # rows of the arrays
    all_weights: np.ndarray  # for every row of the arrays

    @classmethod
    def all_of(cls, arrays: Arrays[FeedbackFacts], sources: Sequence[Source]) -> Self:
        starts = {name: offsets(arrays[name]) for name in ("length", "read_count", "text_count", "label_count")}
        names = [source.name for source in sources]
        return cls(arrays, names, starts, np.arange(len(arrays["kind"])), arrays["weight"])

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return replace(self, members=self.members[indices])

    def column(self, name: str) -> np.ndarray:
        return self.arrays[name][self.members]

    def table(self, name: str) -> np.ndarray:
        """Of a column that has several values per example."""
        return self.arrays[name].reshape(len(self.arrays["kind"]), -1)[self.members]

    @property
    def weights(self) -> np.ndarray:
        """How much each example counts in the training loss."""
        return self.all_weights[self.members].astype(float)

    def reweighted(self, factors: np.ndarray) -> Self:
        weights = self.all_weights.astype(float)
        weights[self.members] *= factors
        return replace(self, all_weights=weights)

    @property
    def relative(self) -> np.ndarray:
        """Whether only the differences between an example's rewards matter."""
        return np.isin(self.column("kind"), (Kind.PAIR, Kind.RANKING))

    @property
    def text_examples(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.column("text_count"))

    @property
    def answer_lengths(self) -> np.ndarray:
        """For each read, the tokens of the answer or step that it judges."""
        return self.arrays["answer_length"][self.read_rows]

    @property
    def attributes(self) -> list[str]:
        return list(self.arrays.facts.attributes)

    @property
    def text_rows(self) -> np.ndarray:
        first = self.starts["text_count"]
        return ranges(first[self.members], first[self.members + 1])

    def _read_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        first_text, first_read = self.starts["text_count"], self.starts["read_count"]
        return first_read[first_text[self.members]], first_read[first_text[self.members + 1]]

    @property
    def read_rows(self) -> np.ndarray:
        return ranges(*self._read_bounds())

    @property
    def read_counts(self) -> np.ndarray:
        starts, stops = self._read_bounds()
        return stops - starts

    @property
    def read_lengths(self) -> np.ndarray:
        """For each read, its text's length before any cut."""
        rows = self.text_rows
        return np.repeat(self.arrays["full_length"][rows], self.arrays["read_count"][rows])

    @property
    def truncated(self) -> int:
        rows = self.text_rows
        cut = self.arrays["length"][rows] < self.arrays["full_length"][rows]
        return len(np.unique(np.repeat(self.members, self.column("text_count"))[cut]))

    def _slices(self, values: str, counts: str, rows: np.ndarray) -> list[np.ndarray]:
        array, starts = self.arrays[values], self.starts[counts]
        return [array[start:stop] for start, stop in zip(starts[rows].tolist(), starts[rows + 1].tolist(), strict=True)]

    def texts(self) -> list[np.ndarray]:
        return self._slices("tokens", "length", self.text_rows)

    def reads(self) -> list[np.ndarray]:
        return self._slices("reads", "read_count", self.text_rows)

    def labels(self) -> list[np.ndarray]:
        return self._slices("labels", "label_count", self.members)

    def first_texts(self) -> list[np.ndarray]:
        return self._slices("tokens", "length", self.starts["text_count"][self.members])

    def related(self, indices: np.ndarray, usual: int, most: int) -> tuple[list[np.ndarray], np.ndarray]:
        """These examples in groups with a common opening, such as the rows of one prompt, and each group's cost."""
        part = self[indices]
        groups, costs = related_groups(part.first_texts(), part.column("cost"), usual, most)
        return [indices[group] for group in groups], costs

    def where(self, index: int, *, short: bool = False) -> str:
        row = self.members[index]
        name = self.source_names[self.arrays["source"][row]]
        return f"{without_folders(name) if short else name}, line {self.arrays['line'][row]}"

    def _present_names(self) -> dict[str, str]:
        """The cache goes by content, and may have met the files under other names."""
        return dict(zip(self.arrays.facts.names, self.source_names, strict=True))

    def skipped(self) -> list[SkippedRow]:
        names = self._present_names()
        return [replace(row, file=names.get(row.file, row.file)) for row in self.arrays.facts.skipped]

    def encodings(self) -> dict[str, str]:
        names = self._present_names()
        return {names[name]: encoding for name, encoding in self.arrays.facts.encodings.items()}
