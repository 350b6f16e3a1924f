"""The parts of public data sets that a path cannot reach."""

import itertools
from collections.abc import Iterator, Sequence

from recipes.common.data.columns import dig
from recipes.common.data.rows import BrokenRow, as_list, as_text
from recipes.common.feedback.exports.export import Values, meaning

PREDICTIONS = tuple(f"prediction {number}" for number in (1, 2, 3, 4))
STEP_MARK, FIRST_STEP = "ки", "Step 1:"


def has_no_other_verdict(early: Sequence[Values]) -> bool:
    """In a file with a verdict of its own, a strength says only by how much."""
    return all(dig(early[0], name) is None for name in ("winner", "preference", "preferred", "label", "choice"))


def six_verdicts(values: Values) -> Iterator[Values]:
    verdicts = as_list(dig(values, "preference"), "preference")
    if len(verdicts) != 6:
        raise BrokenRow(f"`preference` should have a verdict for each of the 6 pairs, and has {len(verdicts)}")
    for (first, second), verdict in zip(itertools.combinations(PREDICTIONS, 2), verdicts, strict=True):
        winner = meaning("preference", {1: "first", 2: "second", 0: "tie"}, verdict)
        yield {"first": dig(values, first), "second": dig(values, second), "winner": winner}


def rated_steps(values: Values) -> Iterator[Values]:
    """Each rated candidate, behind the steps that were taken. A neutral step is no mistake."""
    taken: list[str] = []
    labels: list[bool] = []
    for step in dig(values, "label.steps"):
        for option in step["completions"] or ():
            if option.get("rating") is not None:
                yield {"steps": [*taken, option["text"]], "labels": [*labels, option["rating"] >= 0]}
        chosen = step.get("chosen_completion")
        if best := step.get("human_completion") if chosen is None else step["completions"][chosen]:
            taken.append(best["text"])
            labels.append(best.get("rating") != -1)


def has_step_marks(early: Sequence[Values]) -> bool:
    text, label = (str(dig(early[0], name)).rstrip() for name in ("input", "label"))
    return text.endswith(STEP_MARK) and label.endswith(("+", "-"))


def _signed_steps(values: Values) -> Iterator[tuple[str, bool]]:
    """`label` is `input` with a sign in place of each mark."""
    text, label = (as_text(dig(values, name), name).strip() for name in ("input", "label"))
    *pieces, rest = text.split(STEP_MARK)
    start = place = 0
    for piece in pieces:
        place += len(piece)
        if label.startswith(STEP_MARK, place):  # the same letters, in a Russian word
            place += len(STEP_MARK)
        elif label.startswith(("+", "-"), place) and label.endswith(piece, 0, place):
            yield label[start:place].strip(), label[place] == "+"
            start = place = place + 1
        else:
            raise BrokenRow(f"`label` should repeat `input`, with + or - in place of each {STEP_MARK}")
    if rest or not start:
        raise BrokenRow(f"`input` should end with the step mark {STEP_MARK}")


def marked_steps(values: Values) -> Values:
    opening, *later = (step for step, _ in _signed_steps(values))
    question, cue, first = opening.partition(FIRST_STEP)
    if not cue:  # then the question ends with the last sentence that asks something, or with its line
        end = opening.rfind("?") + 1 or opening.find("\n") + 1
        question, first = opening[:end], opening[end:].lstrip()
    return {"prompt": question.strip(), "steps": [cue + first, *later]}


def step_signs(values: Values) -> list[bool]:
    return [sign for _, sign in _signed_steps(values)]
