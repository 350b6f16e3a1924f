"""From rows to the tokens that a model continues, and from its tokens back to text."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from launcher.errors import UserError
from recipes.common.data.columns import CONVERSATION_ROLES, ColumnNames, cells_by_role, columns_of, peek
from recipes.common.data.rows import BrokenRow, NoSignal, Row, plain_name
from recipes.common.data.sources import File, Source, is_table, suffix_of
from recipes.common.generation.settings import GenerateSettings
from recipes.common.model.base_model import BaseModel
from recipes.common.settings import FileSettings
from recipes.common.text.encoder import Encoder
from recipes.common.text.fitting import OPEN
from recipes.common.text.messages import Chat, chat_of, prompt_of
from recipes.common.text.spelling import Spelling
from recipes.common.text.turns import message

MAX_ROW_CHARACTERS = 10_000_000
ROLES = CONVERSATION_ROLES | {"chosen": ("chosen",)}
ASKING_ROLES = ("prompt", "messages", "input", "history")
# Earlier answers and their marks. Whoever reads the output would take them for the new answers' rivals, or marks.
EARLIER_RESULTS = re.compile(
    r"(response_)?(chosen|rejected)(_response)?|first|second|scores|ratings|rewards|ranks|best|unfinished"
    r"|(response|output|answer|completion|prediction|candidate|summary)_?(\d+|[a-h])"
)
CONTEXT_TOKENS = 8  # a tokenizer may drop the space at the start of a text, so an answer is decoded behind these


def start_id(encoder: Encoder) -> int:
    """The model's BOS; without one, the end token, which stood between documents in pre-training."""
    return encoder.start_ids[0] if encoder.start_ids else encoder.end_id


def end_ids(encoder: Encoder) -> list[int]:
    return sorted({encoder.end_id, encoder.end_of_turn_id or encoder.end_id})


@dataclass(frozen=True)
class Prompt:
    number: int  # seeds its answers
    chat: Chat
    ids: np.ndarray
    limit: int  # of an answer's tokens
    is_text: bool  # to be continued, rather than answered


@dataclass(frozen=True)
class Question:
    """A row of the input."""

    row: Row
    chat: Chat | BrokenRow
    added: dict[str, Any] = field(default_factory=dict)  # the prompt, where the row's own columns do not spell it
    displaced: Sequence[str] = ()


class Prompter:
    def __init__(self, encoder: Encoder, base: BaseModel, knows_chat: bool, settings: GenerateSettings) -> None:
        self.encoder, self.positions, self.settings, self.ends = encoder, base.positions, settings, end_ids(encoder)
        self.converses = settings.format == "chat" or settings.chat or (settings.format == "auto" and knows_chat)

    def prompt(self, number: int, chat: Chat) -> Prompt:
        encoder, settings = self.encoder, self.settings
        chat = chat_of({"system": settings.system, "tools": chat.tools}, chat.messages)
        is_text = not self.converses and len(chat.messages) == 1 and not chat.tools
        if is_text:
            # In training a space belonged to the word after it, so the model has never seen a text end with one.
            ids = np.r_[start_id(encoder), encoder.tokenize([chat.messages[0]["content"].rstrip(" ")])[0]]
        elif settings.format == "text":
            raise BrokenRow("it is a conversation, which --format text cannot continue")
        else:
            (ids,) = encoder.tokenize([encoder.render(chat, for_answer=True)])
        if self.positions and len(ids) >= self.positions:
            raise BrokenRow(f"the prompt has {len(ids):,} tokens, and the model has {self.positions:,} positions")
        limit = min(settings.max_new_tokens, self.positions - len(ids) if self.positions else settings.max_new_tokens)
        return Prompt(number, chat, ids.astype(np.int32), limit, is_text)

    def text_of(self, prompt: Prompt, ids: np.ndarray) -> str:
        context = prompt.ids[-CONTEXT_TOKENS:].tolist()
        before, whole, alone = self.encoder.backend.decode_batch([context, context + ids.tolist(), ids.tolist()])
        text = str(whole.removeprefix(before) if whole.startswith(before) else alone)
        if prompt.is_text:
            return text
        if before.rstrip().endswith(OPEN):  # the template has begun the answer's reasoning
            return str(before[before.rindex(OPEN) :] + text)
        return text if before[-1:].isspace() else text.removeprefix(" ")  # a space after "Assistant:" is the template's


def _question(row: Row, cells: dict[str, Any], roles: dict[str, str]) -> Question:
    given = [role for role in ("prompt", "messages", "input", "chosen", "text") if cells.get(role) is not None]
    if not given or (given == ["chosen"] and isinstance(cells["chosen"], str)):
        raise BrokenRow("it has no prompt, messages or text; see --data.columns")
    own = given[0] in ASKING_ROLES
    messages = prompt_of(cells if own else {"prompt": cells[given[0]]})
    while messages and messages[-1]["role"] == "assistant":
        messages, own = messages[:-1], False
    if not messages:
        raise BrokenRow("it has no turn to answer")
    asking = [roles[role] for role in ASKING_ROLES if role in roles]
    displaced = [name for name in row.values if EARLIER_RESULTS.fullmatch(plain_name(name)) and name not in asking]
    if own:
        return Question(row, chat_of(cells, messages), {}, displaced)
    spelled = cells["text"] if given[0] == "text" else messages
    return Question(row, chat_of(cells, messages), {"prompt": spelled}, displaced + asking)


def _rows(source: Source, names: ColumnNames, encoding: str | None) -> Iterator[Row]:
    if isinstance(source, File) and suffix_of(source.path) == ".txt":
        with source.open(encoding) as file:
            lines = ((number, line.removesuffix("\n")) for number, line in enumerate(file, 1) if line.strip())
            yield from (Row(source.name, number, {"prompt": line}) for number, line in lines)
    else:
        yield from source.rows(names.known, encoding, MAX_ROW_CHARACTERS)


def _questions(source: Source, names: ColumnNames, encoding: str | None) -> Iterator[Question]:
    early, rows = peek(_rows(source, names, encoding))
    if early:
        names.check_paths(early)
        names.check_renames_used(columns := columns_of(early))
        if not names.match(columns).keys() & {*ASKING_ROLES, "chosen", "text"}:
            raise UserError(
                f"{source.name} has no prompt, messages or text. Its columns: {', '.join(columns)}. "
                "Name yours, as in --data.columns prompt=COLUMN."
            )

    def roles_of(row: Row) -> dict[str, str]:
        return names.match([name for name, value in row.values.items() if value is not None])

    spelling = Spelling([cells_by_role(row, roles_of(row)) for row in early], ["chosen"], is_table(source))
    for row in rows:
        try:
            yield _question(row, spelling.typed(cells_by_role(row, roles := roles_of(row))), roles)
        except (BrokenRow, NoSignal) as error:
            yield Question(row, BrokenRow(str(error)))


def read_questions(sources: Sequence[Source], settings: FileSettings) -> Iterator[Question]:
    names = ColumnNames(ROLES, settings.columns)
    questions = (question for source in sources for question in _questions(source, names, settings.encoding))
    return itertools.islice(questions, settings.max_rows)


def asked(text: str) -> Chat:
    return Chat([message("user", text)])
