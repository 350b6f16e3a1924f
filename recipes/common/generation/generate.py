"""The `generate` command, and its rows. What it shows for one prompt or a chat is in terminal.py."""

import itertools
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from launcher import console
from launcher.errors import UserError
from launcher.runtime.cuda import release_memory
from launcher.runtime.world import World
from recipes.common.data.accounts import show_encodings
from recipes.common.data.rows import BrokenRow, Row, Skipped
from recipes.common.data.sources import ROW_SUFFIXES, check_not_input, find_sources, unusual_encodings
from recipes.common.data.spool import Spool
from recipes.common.data.writers import check_writable
from recipes.common.generation import terminal
from recipes.common.generation.answering import Answerer
from recipes.common.generation.judging import Judge, answered
from recipes.common.generation.prompts import Prompt, Prompter, Question, asked, read_questions
from recipes.common.generation.settings import GenerateSettings
from recipes.common.model.saved import LanguageRecord, SavedModel
from recipes.common.output import Writer, rows_output, with_columns
from recipes.common.text.messages import Chat

ANSWERS_PER_CHUNK = 4096  # and rank


@dataclass
class Result:
    question: Question
    chat: Chat | None  # None if the row is broken
    added: dict[str, Any] = field(default_factory=dict)

    def fail(self, error: BrokenRow) -> None:
        self.added["error"] = f"{self.question.row.where}: {error}"

    def row(self) -> dict[str, Any]:
        return with_columns(self.question.row.values, self.question.added | self.added, self.question.displaced)


def generate(settings: GenerateSettings, world: World, judge_name: str) -> None:
    saved = SavedModel.of(settings.run, LanguageRecord)
    base = saved.base(settings.cache_dir, settings.base)
    prompter = Prompter(saved.encoder(), base, saved.details.chat, settings)
    judge = pkgutil.resolve_name(judge_name)(settings, world) if settings.reward else None

    def load() -> Answerer:
        return Answerer(saved.for_command(settings, world), prompter, settings, world)

    if settings.file or settings.output:
        with rows_output(settings.output, world) as writer:
            _write_rows(settings, world, prompter, load, judge, writer)
    elif settings.prompt is None and prompter.converses and not settings.compare:
        terminal.converse(load(), judge)
    else:
        terminal.answer_once(prompter, load, judge)


def _prompted(questions: Iterable[Question], prompter: Prompter) -> Iterator[tuple[Question, Prompt | BrokenRow]]:
    for number, question in enumerate(questions):
        try:
            chat = question.chat
            yield question, chat if isinstance(chat, BrokenRow) else prompter.prompt(number, chat)
        except BrokenRow as error:
            yield question, error


def _checked_rows(questions: Iterable[Question], prompter: Prompter) -> Iterator[dict[str, Any]]:
    """Meets every row's faults, so that none can come after hours of generating."""
    skipped = Skipped(prompter.settings.data.skip_broken)
    for question, prompt in _prompted(questions, prompter):
        if isinstance(prompt, BrokenRow):
            skipped.broken(question.row, prompt)
        yield question.row.values


def _answered(questions: Iterable[Question], answerer: Answerer, count: int) -> Iterator[list[Result]]:
    n = answerer.settings.n
    size = ANSWERS_PER_CHUNK * answerer.world.size // n
    with console.Bar("Generating", count * n, "answers") as bar:
        for chunk in itertools.batched(_prompted(questions, answerer.prompter), size, strict=False):
            written, results = iter(answerer([p for _, p in chunk if isinstance(p, Prompt)], bar)), []
            for question, prompt in chunk:
                results.append(result := Result(question, prompt.chat if isinstance(prompt, Prompt) else None))
                if isinstance(prompt, BrokenRow):
                    result.fail(prompt)
                    continue
                answers = next(written)
                result.added["answers"] = [answer.text for answer in answers]
                if unfinished := [index for index, answer in enumerate(answers) if not answer.finished]:
                    result.added["unfinished"] = unfinished
            yield results


def _scored(chunks: Iterable[list[Result]], judge: Judge, count: int) -> Iterator[list[Result]]:
    """All answers wait on the disk first, so that the two models need not fit a card together."""
    with Spool[list[Result]]() as spool:
        for chunk in chunks:
            spool.append(chunk)
        release_memory()
        with console.Bar("Scoring", count, "rows") as bar:
            for chunk in spool:
                sound = [result for result in chunk if result.chat]
                verdicts = judge([answered(result.chat, result.added["answers"]) for result in chunk if result.chat])
                for result, scores in zip(sound, verdicts, strict=True):
                    if isinstance(scores, BrokenRow):
                        result.fail(scores)
                    else:
                        result.added |= {"scores": scores.values, "best": scores.best}
                        result.added |= {"truncated": True} if scores.truncated else {}
                bar.advance(len(chunk))
                yield chunk


def _write_rows(
    settings: GenerateSettings,
    world: World,
    prompter: Prompter,
    load: Callable[[], Answerer],
    judge: Judge | None,
    writer: Callable[[], Writer],
) -> None:
    sources = find_sources([settings.file], None, (*ROW_SUFFIXES, ".txt")) if settings.file else []
    check_not_input(sources, settings.output)

    def questions() -> Iterable[Question]:
        if settings.prompt is None:
            return read_questions(sources, settings.data)
        return [Question(Row("--prompt", 1, {"prompt": settings.prompt}), asked(settings.prompt))]

    count = world.from_main(lambda: check_writable(settings.output, _checked_rows(questions(), prompter)))
    if not count:
        raise UserError(f"{settings.file} holds no prompts. Check the file.")
    show_encodings(unusual_encodings(sources, settings.data.encoding))
    totals = Counter[str]()
    with writer() as write:
        chunks = _answered(questions(), load(), count)
        for result in itertools.chain.from_iterable(_scored(chunks, judge, count) if judge else chunks):
            write(result.row())
            totals.update({name: len(v) if isinstance(v, list) else 1 for name, v in result.added.items()})
    notes = {
        "unfinished": "answers stopped at the limit of tokens (see --max_new_tokens), and are listed in `unfinished`",
        "truncated": "rows were longer than the reward model reads, and have `truncated`",
        "error": "rows are broken, and have an `error`",
    }
    console.say(f"Wrote {count:,} rows with {totals['answers']:,} answers to {settings.output or 'standard output'}.")
    for name in filter(totals.get, notes):
        console.say(f"{totals[name]:,} {notes[name]}.")
