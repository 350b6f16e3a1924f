"""Fitting a conversation to a template: each part goes where the template shows it, or else into the text."""

import itertools
import re
from collections.abc import Iterator

from recipes.common.text.abilities import Abilities
from recipes.common.text.messages import Chat
from recipes.common.text.turns import REASONING, REASONING_FIELDS, Message, as_json, message

OPEN, CLOSE = "<think>", "</think>"
NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")


def with_think_tags(turn: Message) -> str:
    """An answer's content, with its reasoning written in front."""
    return f"{OPEN}\n{turn[REASONING]}\n{CLOSE}\n\n{turn['content']}" if REASONING in turn else turn["content"]


def reasoning_of(fitted: Message) -> str:
    """What a turn holds in the template's own field for reasoning."""
    return "".join(fitted.get(field, "") for field in REASONING_FIELDS)


def _without(turn: Message, *fields: str) -> Message:
    return {key: value for key, value in turn.items() if key not in fields}


class Fitting:
    def __init__(self, can: Abilities, plainly: bool) -> None:
        """`plainly` uses none of the template's own forms for reasoning and tools."""
        self.can, self.plainly, self.call_numbers = can, plainly, itertools.count()

    def fit(self, chat: Chat) -> Chat:
        messages: list[Message] = []
        for turn, results in _with_results(chat.messages):
            for part in self._turns(turn, results):
                joins = part["role"] == "system" or (part["role"] == "user" and (self.plainly or part is not turn))
                if joins and messages and messages[-1]["role"] == part["role"]:
                    part = message(part["role"], f"{messages.pop()['content']}\n\n{part['content']}")
                messages.append(part)
        tools = chat.tools
        if tools and (self.plainly or not self.can.tools):
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages, tools = [message("system", "\n\n".join([*system, f"Tools: {as_json(tools)}"])), *messages], None
        if len(messages) > 1 and messages[0]["role"] == "system" and not self.can.system:
            if messages[1]["role"] == "user":
                messages[:2] = [messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}]
            else:
                messages[0] = message("user", messages[0]["content"])
        return Chat(messages, tools)

    def _turns(self, turn: Message, results: list[Message]) -> Iterator[Message]:
        if turn["role"] == "assistant":
            turn = self._reasoned(turn)
        elif turn["role"] == "tool":
            yield from self._results([turn, *results], shown=self.can.result_after_text)
            return
        if self._calls_natively(turn):
            yield from self._calls(turn, results)
            return
        if calls := turn.get("tool_calls"):
            written = as_json([call.get("function", call) for call in calls])
            turn = _without(turn, "tool_calls") | {
                "content": "\n".join(filter(None, [turn["content"].rstrip("\n"), written]))
            }
        yield turn
        if results:
            yield from self._results(results, shown=self.can.result_after_text)

    def _calls_natively(self, turn: Message) -> bool:
        if "tool_calls" not in turn or self.plainly or not self.can.calls:
            return False
        return not turn["content"] or self.can.text_beside_calls

    def _results(self, results: list[Message], *, shown: bool) -> list[Message]:
        return results if shown and not self.plainly else [message("user", turn["content"]) for turn in results]

    def _reasoned(self, turn: Message) -> Message:
        if REASONING not in turn and CLOSE not in turn["content"]:
            return turn
        field = self.can.reasoning_field_of_calls if self._calls_natively(turn) else self.can.reasoning_field
        field = None if self.plainly else field
        if REASONING not in turn:
            thought, _, answer = turn["content"].partition(CLOSE)
            opened = thought.lstrip().startswith(OPEN)
            # A rollout has no opening tag where the prompt ended with it.
            if not opened and (OPEN in thought or not self.can.knows_think_tags):
                return turn
            if not field:
                return turn if opened else turn | {"content": f"{OPEN}\n{turn['content']}"}
            thought = thought.lstrip().removeprefix(OPEN) if opened else thought
            turn = turn | {REASONING: thought.strip("\n"), "content": answer.lstrip("\n")}
        if not field:
            return _without(turn, REASONING) | {"content": with_think_tags(turn)}
        thought, content = turn[REASONING], turn["content"]
        if content and "tool_calls" in turn and self.can.text_beside_calls > self.can.reasoning_beside_text_and_calls:
            thought, content = f"{thought}\n\n{content}", ""  # the template takes such text for reasoning too
        return _without(turn, REASONING) | {"content": content, field: thought}

    def _calls(self, turn: Message, results: list[Message]) -> Iterator[Message]:
        """Each result is tied to its call by id and name, since templates go by either."""
        calls = [call | {"id": self._id(call.get("id"))} for call in turn["tool_calls"]]
        given = {call.get("id"): number for number, call in enumerate(turn["tool_calls"]) if call.get("id")}
        answered = []
        for place, result in enumerate(results):
            number = given.get(result.get("tool_call_id"), min(place, len(calls) - 1))
            names = {"name": calls[number]["function"]["name"]} | result | {"tool_call_id": calls[number]["id"]}
            answered.append((number, names))
        if len(calls) == 1 or self.can.several_calls:
            rounds = [(turn | {"tool_calls": calls}, [result for _, result in answered])]
        else:
            later = message("assistant", "") | ({"weight": turn["weight"]} if "weight" in turn else {})
            rounds = [
                ((later if number else turn) | {"tool_calls": [call]}, [r for n, r in answered if n == number])
                for number, call in enumerate(calls)
            ]
        for caller, own in rounds:
            yield self.can.styled(caller)
            yield from self._results(own, shown=self.can.result_after_call)

    def _id(self, given: str | None) -> str:
        made = f"call{next(self.call_numbers):05d}"
        return given if given and (self.can.any_call_id or NINE_CHARACTERS.fullmatch(given)) else made


def _with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each turn, with the tools' results that follow it."""
    groups: list[tuple[Message, list[Message]]] = []
    for turn in messages:
        if turn["role"] == "tool" and groups:
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    return groups
