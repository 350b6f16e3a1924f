"""Reading sources as documents. A text document is a stream of pieces, so no file has to fit in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from launcher.errors import UserError
from recipes.causal_lm.settings import DocumentSettings
from recipes.common.data.columns import (
    CONVERSATION_ROLES,
    THUMBS,
    ColumnNames,
    cells_by_role,
    columns_of,
    peek,
    unused_columns,
)
from recipes.common.data.rows import BrokenRow, NoSignal, Row, Skipped, as_list, as_number, as_text, as_truth, is_blank
from recipes.common.data.sources import ROW_SUFFIXES, File, Source, is_table
from recipes.common.text.messages import (
    Chat,
    answer_of,
    chat_of,
    join,
    prompt_of,
    required_messages,
    without_answer,
)
from recipes.common.text.spelling import Spelling

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".org", "", *ROW_SUFFIXES)
ROLES = CONVERSATION_ROLES | {"text": ("text", "content", "document", "body"), "label": THUMBS}
ROLES |= {"answers": ("answers",), "best": ("best",)}  # as `generate --reward` writes them
MAX_ROW_CHARACTERS = 50_000_000
PIECE_CHARACTERS = 2**16


@dataclass(frozen=True)
class Document:
    origin: Row
    content: Iterable[str] | Chat | str  # a text's pieces, a conversation, or a row's text


def pieces_of(text: str) -> Iterator[str]:
    return (text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))


def _numbered_pieces(file: IO[str], unit: str) -> Iterator[tuple[int, str]]:
    """(the line on which its document starts, piece). The newlines between documents belong to none."""
    line, start, held, at_line_start = 1, None, "", True
    for piece in iter(lambda: file.readline(PIECE_CHARACTERS), ""):
        ends_line = piece.endswith("\n")
        if at_line_start and not piece.strip() and len(piece) < PIECE_CHARACTERS:
            start = None
        else:
            if start is None or (unit == "line" and at_line_start):
                start, held = line, ""
            yield start, held + piece.removesuffix("\n")
            held = "\n" * ends_line
        line, at_line_start = line + ends_line, ends_line


def _file_pieces(source: File, settings: DocumentSettings) -> Iterator[tuple[int, str]]:
    with source.open(settings.encoding) as file:
        whole = ((1, piece) for piece in iter(lambda: file.read(PIECE_CHARACTERS), ""))
        for line, piece in whole if settings.document == "file" else _numbered_pieces(file, settings.document):
            if "\0" in piece or (line == 1 and piece.startswith(("%PDF-", "{\\rtf"))):
                raise UserError(f"{source.name} is not plain text. Save it as .txt, or check --data.encoding.")
            yield line, piece


class DocumentReader:
    def __init__(self, settings: DocumentSettings) -> None:
        self.settings, self.names = settings, ColumnNames(ROLES, settings.columns)
        self.skipped = Skipped(settings.skip_broken)
        self.unused_columns: set[str] = set()
        self.message_fields: set[str] = set()

    def read(self, source: Source) -> Iterator[Document]:
        """Each document's pieces must be consumed before the next document is asked for."""
        return self._rows(source) if source.has_rows or not isinstance(source, File) else self._text_file(source)

    def _text_file(self, source: File) -> Iterator[Document]:
        line = 0
        for line, pieces in itertools.groupby(_file_pieces(source, self.settings), key=lambda item: item[0]):
            yield Document(Row(source.name, line), (piece for _, piece in pieces))
        if not line:
            self.skipped.add(Row(source.name, 1), "empty")

    def _rows(self, source: Source) -> Iterator[Document]:
        early, rows = peek(source.rows(self.names.known, self.settings.encoding, MAX_ROW_CHARACTERS))
        self.names.check_paths(early)
        columns = dict.fromkeys(columns_of(early))
        roles: dict[str, str] = {}
        for row in rows:
            try:
                if row.problem:
                    raise BrokenRow(row.problem)
                if not roles or not row.values.keys() <= columns.keys():  # a late row may bring a new column
                    columns |= dict.fromkeys(row.values)
                    roles = self._roles(source, list(columns), early or [row])
                    cells = [cells_by_role(other, roles) for other in early or [row]]
                    spelling = Spelling(cells, ["completion"] * ("completion" in roles), is_table(source))
                content = _content(spelling.typed(cells_by_role(row, roles)))
                self.message_fields.update(content.own_fields() if isinstance(content, Chat) else ())
                yield Document(row, content)
            except BrokenRow as error:
                self.skipped.broken(row, error)
            except NoSignal as reason:
                self.skipped.add(row, str(reason))
        self.unused_columns.update(unused_columns(list(columns), roles.values()))

    def _roles(self, source: Source, columns: Sequence[str], early: list[Row]) -> dict[str, str]:
        self.names.check_renames_used(columns)
        roles = self.names.match(columns)
        # Beside a prompt and an answer, `messages` is the whole conversation, and the answer may be just its result.
        whole = {"messages", "prompt"} <= roles.keys() and "completion" not in self.settings.columns
        asks = roles.keys() & {"prompt", "input", "messages"}
        if asks and "answers" in roles and ("best" in roles or _one_answer_each(early, roles)):
            wanted = roles.keys() - {"text", "completion", "label"}
        elif "completion" in roles and asks and not whole:
            wanted = roles.keys() - {"text", "answers", "best"}
        elif roles.keys() & {"messages", "text"}:
            wanted = {"messages", "system", "tools", "functions", "label"} if "messages" in roles else {"text"}
        else:
            raise UserError(
                f"{source.name} has no text, messages, or prompt and completion. Its columns: {', '.join(columns)}. "
                "Name yours, as in --data.columns text=COLUMN."
            )
        labels = (cells_by_role(row, roles).get("label") for row in early)
        if self.settings.keep_disliked or not ("label" in self.settings.columns or all(map(_may_be_thumbs, labels))):
            wanted.discard("label")
        return {role: column for role, column in roles.items() if role in wanted}


def _one_answer_each(early: list[Row], roles: dict[str, str]) -> bool:
    """Of rows that have no other answer."""
    cells = [cells_by_role(row, roles)["answers"] for row in early]
    return "completion" not in roles and all(isinstance(cell, list) and len(cell) == 1 for cell in cells)


def _best_answer(cells: dict[str, Any]) -> Any:
    answers = as_list(cells["answers"], "answers")
    best = 0 if len(answers) == 1 else as_number(cells.get("best"), "best")
    if best not in range(len(answers)):
        raise BrokenRow(f"`best` should be the index of one of the {len(answers)} answers, not {best:g}")
    return answers[int(best)]


def _is_disliked(label: Any) -> bool:
    return not is_blank(label) and not as_truth(label, "label")


def _may_be_thumbs(label: Any) -> bool:
    try:
        _is_disliked(label)
    except BrokenRow:
        return False
    return True


def _content(cells: dict[str, Any]) -> Chat | str:
    if _is_disliked(cells.get("label")):
        raise NoSignal("disliked")
    if "answers" in cells:
        cells = cells | {"completion": _best_answer(cells)}
    if "completion" in cells:
        answer = answer_of(cells["completion"], "completion")
        prompt = without_answer(prompt_of(cells), [answer])
        chat = chat_of(cells, join(prompt, answer))
        asked = len(chat_of(cells, prompt).messages) if prompt else 0
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in chat.messages[:asked]]
        return Chat([*context, *chat.messages[asked:]], chat.tools)
    if "messages" in cells:
        return chat_of(cells, required_messages(cells["messages"], "messages"))
    return as_text(cells.get("text"), "text")
