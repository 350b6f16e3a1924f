"""Label Studio's and Argilla's exports, in which the user named the fields and questions, and many people answer."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from recipes.common.data.rows import BrokenRow, NoSignal, as_list, plain_name
from recipes.common.feedback.exports.export import Values
from recipes.common.feedback.texts import numbered

RESPONSES = ".responses"
BOOKKEEPING = re.compile(r"id|_server_id|status|external_id|metadata|vectors|.*[.\-](responses|suggestion)([.\-].*)?")


def _answer_fields(fields: Values) -> dict[str, str]:
    """Suffix to name, for fields such as answer1 and answer2."""
    names = {plain_name(name): name for name in fields}
    return {suffix: names[name] for suffix, name in numbered(names).items()}


def task_data(values: Values) -> Values:
    return dict(values["data"])


def _task_result(result: Values, data: Values) -> Values:
    kind, value, question = result.get("type"), result.get("value") or {}, str(result.get("from_name"))
    if kind == "pairwise":
        if (side := value.get("selected")) not in ("left", "right"):
            return {}
        left, others = result.get("to_name"), [*_answer_fields(data).values()]
        if left in others and len(others) == 2:  # the page may show them in another order than their names have
            others.remove(left)
            side = left if side == "left" else others[0]
        return {question: side}
    if kind == "choices" and len(value["choices"]) == 1:
        return {question: value["choices"][0]}
    return {question: value[kind]} if kind in ("rating", "number") else {}


def task_annotations(values: Values) -> Iterator[Values | NoSignal]:
    for annotation in values.get("annotations") or ():
        results = [_task_result(result, values["data"]) for result in annotation.get("result") or ()]
        answered = {name: value for result in results for name, value in result.items()}
        yield NoSignal("cancelled") if annotation.get("was_cancelled") else answered or NoSignal("not labelled")


def _is_first_version(cell: Any) -> bool:
    """Argilla 1 keeps a question's responses in a column of the question's name."""
    one = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(one, dict) and {"user_id", "value", "status"} <= one.keys()


def _is_nested(values: Values) -> bool:
    return isinstance(values.get("fields"), dict) and isinstance(values.get("responses"), dict)


def is_argilla(early: Sequence[Values]) -> bool:
    return any(
        _is_nested(values) or any(name.endswith(RESPONSES) or _is_first_version(cell) for name, cell in values.items())
        for values in early
    )


def record_fields(values: Values) -> Values:
    if isinstance(values.get("fields"), dict):
        return dict(values["fields"])
    return {
        name: cell
        for name, cell in values.items()
        if not BOOKKEEPING.fullmatch(name) and not _is_first_version(cell) and cell not in (None, [])
    }


def _responses(values: Values) -> Iterator[tuple[str, Values]]:
    """Each response with its question."""
    for name, cell in (values["responses"] if _is_nested(values) else values).items():
        if name.endswith(RESPONSES) and cell not in (None, "", [], "[]"):
            lists = {"value": cell, "user_id": values.get(f"{name}.users"), "status": values.get(f"{name}.status")}
            name, cell = name.removesuffix(RESPONSES), {key: as_list(v, name) for key, v in lists.items() if v}
        elif not _is_nested(values) and not _is_first_version(cell):
            continue
        if isinstance(cell, dict):
            cell = [dict(zip(cell, items, strict=False)) for items in zip(*cell.values(), strict=False)]
        for number, response in enumerate(cell or ()):
            yield name, response | {"user_id": response.get("user_id") or number}


def _ranking(order: Any, fields: Values) -> Values | None:
    """A ranking names the fields, best first, or else their numbers."""
    if isinstance(order, dict) and order.keys() == {"rank", "value"}:
        order = [{"rank": rank, "value": value} for rank, value in zip(order["rank"], order["value"], strict=True)]
    if not isinstance(order, list) or len(order) < 2:
        return None
    items = [item if isinstance(item, dict) else {"value": item} for item in order]
    by_name, by_suffix = {plain_name(name): name for name in fields}, _answer_fields(fields)
    words = [plain_name(str(item.get("value"))) for item in items]
    names = [by_name.get(word) or by_suffix.get(re.sub(r".*?(\d+|(?<=_)[a-h])$", r"\1", word)) for word in words]
    if None in names:
        return None
    if len(set(names)) < len(names):
        raise BrokenRow("a ranking names one answer twice")
    ranks = [item.get("rank") or place for place, item in enumerate(items, 1)]
    return {"answers": [fields[str(name)] for name in names], "ranks": ranks}


def record_responses(values: Values) -> Iterator[Values | NoSignal]:
    people: dict[Any, Values] = {}
    statuses: dict[Any, str] = {}
    for question, response in _responses(values):
        answered = people.setdefault(person := response["user_id"], {})
        statuses[person] = response.get("status") or "submitted"
        if (value := response.get("value")) is not None:
            answered |= _ranking(value, record_fields(values)) or {question: value}
    for person, answered in people.items():
        yield (answered or NoSignal("not labelled")) if statuses[person] == "submitted" else NoSignal(statuses[person])
