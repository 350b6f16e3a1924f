"""Recognising a file's layout, and one small adapter per layout onto Record."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from launcher.errors import UserError
from recipes.common.data.columns import THUMBS, ColumnNames, cells_by_role, column_of, unused_columns
from recipes.common.data.rows import BrokenRow, NoSignal, Row, as_list, as_number, as_truth, is_blank, plain_name
from recipes.common.data.sources import Source, is_table
from recipes.common.feedback import texts
from recipes.common.feedback.records import Kind, Record, pair, ranking
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.feedback.texts import ANSWER, TEXT_ROLES, Cells, numbered
from recipes.common.feedback.verdicts import Verdicts, probability

SCORE, RANK = r"(?:score|rating)_?(\d+|[a-h])", r"rank_?(\d+|[a-h])"
USUAL_ATTRIBUTES = (
    *("helpfulness", "correctness", "coherence", "complexity", "verbosity", "honesty", "truthfulness"),
    *("instruction_following", "harmlessness", "safety", "relevance", "fluency", "quality", "creativity", "humor"),
)
ROLES = TEXT_ROLES | {
    "label": THUMBS,
    "verdict": ("winner", "better_response_id", "preference", "preferred", "verdict", "choice", "better"),
    "first_wins": ("winner_model_a", "winner_a", "a_wins"),
    "second_wins": ("winner_model_b", "winner_b", "b_wins"),
    "tie": ("winner_tie", "tie"),
    "margin": ("margin",),
    "chosen_score": ("chosen_score", "score_chosen", "chosen_rating"),
    "rejected_score": ("rejected_score", "score_rejected", "rejected_rating"),
    "scores": ("scores", "ratings", "rewards"),
    "ranks": ("ranks",),
    "order": (),
    "score": ("score", "rating", "stars", "reward", "overall_score"),
    "subset": ("subset",),
    "weight": ("weight",),
}
# Only for telling the user which layout their columns come nearest to.
EXAMPLES = frozendict(
    {
        "pairs": ("prompt", "chosen", "rejected"),
        "two answers and a verdict": ("prompt", "first", "second", "verdict"),
        "rankings": ("prompt", "answers", "scores"),
        "thumbs": ("prompt", "completion", "label"),
        "ratings": ("prompt", "completion", "score"),
        "steps": ("prompt", "answers", "label"),
    }
)


def column_names(settings: FeedbackSettings) -> ColumnNames:
    attributes = [plain_name(name) for name in settings.attributes] or USUAL_ATTRIBUTES
    own_roles = {f"attribute:{name}": (name,) for name in attributes}
    return ColumnNames(own_roles | ROLES, settings.columns, f"{ANSWER}|{SCORE}|{RANK}")


class Layout:
    """One source's layout. `attributes` is shared by a run's sources, and grows as they bring new ones."""

    def __init__(
        self,
        source: Source,
        columns: Sequence[str],
        early: list[Row],
        settings: FeedbackSettings,
        attributes: list[str],
    ) -> None:
        self.source, self.settings, self.attributes = source.name, settings, attributes
        self.roles = column_names(settings).match(columns)
        self.verdicts: Verdicts | None = None
        self.name, self.adapt, used = self._detect(columns, early[0])
        used |= {"subset", "weight", "system", "tools", "functions"}
        used |= {"prompt", "input", "history"} if "prompt" in self.roles else {"messages", "input"}
        self.roles = {role: column for role, column in self.roles.items() if role in used}
        self.unused = unused_columns(columns, self.roles.values())
        if idle := [name for name in settings.columns.values() if column_of(name, columns) in self.unused]:
            raise UserError(
                f"{self.source} has the layout {self.name}, in which `{min(idle)}` plays no part. Check --data.columns."
            )
        self.spelling = texts.spelling_of([cells_by_role(row, self.roles) for row in early], is_table(source))
        self.low_labels: set[str] = set()

    def read(self, row: Row) -> tuple[Record, str]:
        """The row's record and its subset."""
        cells = self.spelling.typed(cells_by_role(row, self.roles))
        weight = 1.0 if is_blank(cells.get("weight")) else as_number(cells["weight"], self.roles["weight"])
        if weight < 0:
            raise BrokenRow(f"`{self.roles['weight']}` should be at least 0, not {weight:g}")
        return replace(self.adapt(cells), weight=weight), str(cells.get("subset") or "")

    def finish(self) -> None:
        if self.verdicts:
            self.verdicts.check_settled()

    def _detect(self, columns: Sequence[str], first: Row) -> tuple[str, Callable[[Cells], Record], set[str]]:
        has, answers = set(self.roles), texts.answer_roles(self.roles)
        margins = {"column": {"margin"}, "ratings": {"chosen_score", "rejected_score"}, "none": set()}
        margin = margins[self.settings.margin]
        if sides := texts.side_roles(has):
            return "pairs" if "chosen" in sides else "pre-tokenised pairs", self._chosen_and_rejected, sides | margin
        if len(answers) == 2 and {"first_wins", "second_wins"} <= has:
            return "two answers and one-hot winners", self._one_hot, {*answers, "first_wins", "second_wins", "tie"}
        if len(answers) == 2 and (role := next((role for role in ("verdict", "label") if role in has), None)):
            self.roles["verdict"] = self.roles.pop(role)
            names = [self.roles[answer] for answer in answers]
            self.verdicts = Verdicts(self.source, self.roles["verdict"], names, self.settings.verdicts)
            return "two answers and a verdict", self._verdict, {*answers, "verdict"} | margin
        marks = numbered(has, SCORE) or numbered(has, RANK)
        if len(answers) > 1 and list(marks) == list(numbered(has)):
            return "rankings", self._ranked_columns, {*answers, *marks.values()}
        listed = cells_by_role(first, self.roles).get("answers")
        named_as_steps = (
            plain_name(self.roles.get("answers", "")) in ("completions", "steps") or "answers" in self.settings.columns
        )
        if {"answers", "label"} <= has and named_as_steps and str(listed).lstrip().startswith("["):
            return "steps", self._steps, {"answers", "label"}
        marked_inside = isinstance(listed, list) and listed and isinstance(listed[0], dict)
        if "answers" in has and (has & {"scores", "ranks", "order"} or marked_inside):
            marks_role = next((role for role in ("scores", "ranks", "order") if role in has), "answers")
            return "rankings", self._ranked_list, {"answers", marks_role}
        if texts.single_text_role(has):
            return self._detect_single(columns)
        raise self._unknown(columns)

    def _detect_single(self, columns: Sequence[str]) -> tuple[str, Callable[[Cells], Record], set[str]]:
        text = str(texts.single_text_role(self.roles))
        used, prefix = ({text, "attention_mask"}, "pre-tokenised ") if text == "input_ids" else ({text}, "")
        rated = [role for role in self.roles if role.startswith("attribute:")]
        if "score" in self.roles and not self.settings.attributes:
            rated.append("score")
        asked_for_ratings = self.settings.attributes or "score" in self.settings.columns
        if "label" in self.roles and not (rated and asked_for_ratings):
            return f"{prefix}thumbs", self._thumbs, {*used, "label"}
        if not rated:
            raise self._unknown(columns)
        self.attributes += [name for role in rated if (name := role.removeprefix("attribute:")) not in self.attributes]
        return f"{prefix}ratings", self._ratings, {*used, *rated}

    def _unknown(self, columns: Sequence[str]) -> UserError:
        has = set(self.roles) | ({"first", "second"} if len(texts.answer_roles(self.roles)) == 2 else set())
        has |= {"prompt", "completion"} if has & {"text", "messages"} else {"prompt"} if "input" in has else set()
        nearest = max(EXAMPLES, key=lambda name: len(has & set(EXAMPLES[name])) / len(EXAMPLES[name]))
        missing = ",".join(f"{role}=COLUMN" for role in EXAMPLES[nearest] if role not in has)
        other = {
            "rankings": " Use ranks=COLUMN for places (1 is best), or order=COLUMN for indices, best first.",
            "thumbs": " For a rating use score=COLUMN, and for several --data.attributes.",
        }
        return UserError(
            f"{self.source} has no layout that is known. Its columns: {', '.join(columns) or 'none'}. The nearest is "
            f"{nearest} ({', '.join(EXAMPLES[nearest])}): pass --data.columns {missing}.{other.get(nearest, '')}"
        )

    def _margin(self, cells: Cells) -> float:
        if self.settings.margin == "ratings":
            chosen, rejected = (as_number(cells.get(role), role) for role in ("chosen_score", "rejected_score"))
            return chosen - rejected
        return 0.0 if is_blank(cells.get("margin")) else as_number(cells["margin"], "margin")

    def _chosen_and_rejected(self, cells: Cells) -> Record:
        answers, chosen = texts.sides(cells)
        if len(answers) == 2:
            return pair(answers[0], answers[1], margin=self._margin(cells))
        return ranking(answers, [float(index < chosen) for index in range(len(answers))])

    def _verdict(self, cells: Cells) -> Record:
        assert self.verdicts
        if is_blank(cells["verdict"]):
            raise BrokenRow(f"`{self.roles['verdict']}` is missing")
        first, second = texts.columns_of_answers(cells)
        return pair(first, second, self.verdicts.probability_of_first(cells["verdict"]), abs(self._margin(cells)))

    def _one_hot(self, cells: Cells) -> Record:
        first, second, tie = (
            0.0 if is_blank(cells.get(role)) else probability(cells[role], self.roles[role])
            for role in ("first_wins", "second_wins", "tie")
        )
        if not first + second + tie and "tie" in cells:
            raise BrokenRow("none of the winner columns is set")
        share = (first + tie / 2) / (first + second + tie) if first + second + tie else 0.5
        answers = texts.columns_of_answers(cells)
        return pair(answers[0], answers[1], share)

    def _ranked_columns(self, cells: Cells) -> Record:
        scores = numbered(cells, SCORE)
        marks = scores or numbered(cells, RANK)
        # A row with fewer answers than the sheet has columns leaves both cells empty.
        filled = [
            (role, marks[n]) for n, role in numbered(cells).items() if cells[role] or not is_blank(cells[marks[n]])
        ]
        answers = texts.with_prompt(cells, [(role, cells[role]) for role, _ in filled])
        return ranking(answers, [as_number(cells[mark], mark) * (1 if scores else -1) for _, mark in filled])

    def _ranked_list(self, cells: Cells) -> Record:
        answers = texts.list_of_answers(cells)
        role = next((role for role in ("scores", "ranks", "order") if role in cells), None)
        if role:
            marks = as_list(cells[role], role)
        else:
            items = [item if isinstance(item, dict) else {} for item in cells["answers"]]
            key = next((key for key in (*ROLES["score"], "rank") if key in items[0]), "score")
            role, marks = "ranks" if key == "rank" else "scores", [item.get(key) for item in items]
        if len(marks) != len(answers):
            raise BrokenRow(f"it has {len(answers)} answers and {len(marks)} {role}")
        numbers = [as_number(mark, role) for mark in marks]
        if role == "order":
            if sorted(numbers) not in (list(range(len(numbers))), list(range(1, len(numbers) + 1))):
                raise BrokenRow("`order` should name each answer's index once")
            numbers = [numbers.index(index) for index in sorted(numbers)]
        return ranking(answers, numbers if role == "scores" else [-number for number in numbers])

    def _steps(self, cells: Cells) -> Record:
        labels = [float(as_truth(label, "labels")) for label in as_list(cells["label"], "labels")]
        if len(labels) != (count := len(as_list(cells["answers"], "completions"))):
            raise BrokenRow(f"it has {count} steps and {len(labels)} labels")
        return Record(Kind.STEPS, texts.steps(cells), labels)

    def _thumbs(self, cells: Cells) -> Record:
        label = cells["label"]
        if isinstance(label, list):
            if len(label) != 1:
                raise BrokenRow(f"it needs one label for the row, and has {len(label)}")
            (label,) = label
        if label == "ignore":
            raise NoSignal("ignored by the annotator")
        self.low_labels |= {str(label).strip().removesuffix(".0")} & {"-1", "0"}
        if len(self.low_labels) > 1:
            column = self.roles["label"]
            raise UserError(
                f"{self.source}: `{column}` has both -1 and 0, so it is a rating. Pass --data.columns score={column}."
            )
        return Record(Kind.THUMBS, texts.single_text(cells), [float(as_truth(label, self.roles["label"]))])

    def _ratings(self, cells: Cells) -> Record:
        values = [
            cells.get(f"attribute:{name}", cells.get("score") if name == "score" else None) for name in self.attributes
        ]
        if all(map(is_blank, values)):
            raise NoSignal("no rating")
        labels = [math.nan if is_blank(v) else as_number(v, n) for n, v in zip(self.attributes, values, strict=True)]
        return Record(Kind.RATING, texts.single_text(cells), labels)
