"""The texts of rows that need no label, as `score` reads them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.common.data.columns import ColumnNames, cells_by_role, peek_columns
from recipes.common.data.rows import BrokenRow, Row
from recipes.common.data.sources import Source
from recipes.common.settings import FileSettings
from recipes.reward.data import texts
from recipes.reward.data.reading import MAX_ROW_CHARACTERS
from recipes.reward.data.records import Text


@dataclass(frozen=True)
class Request:
    row: Row
    texts: list[Text]
    name_scores: Callable[[list[Any]], dict[str, Any]]  # from one value per text to the columns that hold them
    problem: BrokenRow | None = None


def _as_single(values: list[Any]) -> dict[str, Any]:
    return {"score": values[0]}


def _as_several(values: list[Any]) -> dict[str, Any]:
    return {"scores": values}


def _texts_of(cells: dict[str, Any], steps: bool) -> tuple[list[Text], Callable[[list[Any]], dict[str, Any]]]:
    if texts.side_roles(cells):
        found, _ = texts.sides(cells)
        if len(found) > 2:
            return found, _as_several
        return found, lambda values: {"chosen_score": values[0], "rejected_score": values[1]}
    if "answers" in cells:
        return (texts.steps(cells), _as_single) if steps else (texts.list_of_answers(cells), _as_several)
    if len(texts.answer_roles(cells)) > 1:
        return texts.columns_of_answers(cells), _as_several
    if texts.single_text_role(cells):
        return texts.single_text(cells), _as_single
    raise BrokenRow("it has no text, messages, completion, answers, or chosen and rejected; see --data.columns")


def read_requests(sources: Sequence[Source], settings: FileSettings, steps: bool) -> Iterator[Request]:
    names = ColumnNames(texts.TEXT_ROLES, settings.columns, texts.ANSWER)
    for source in sources:
        columns, rows = peek_columns(source.rows(names.known, settings.encoding, MAX_ROW_CHARACTERS))
        if len(sources) == 1 and columns:
            names.check_renames_used(columns)
        for row in rows:
            try:
                # Row by row, so that one file may mix layouts.
                roles = names.match([name for name, value in row.values.items() if value is not None])
                yield Request(row, *_texts_of(cells_by_role(row, roles), steps))
            except BrokenRow as error:
                yield Request(row, [], _as_single, error)
