"""What a chat template can show, found by rendering. Many drop reasoning, tools or system prompts without a word."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from recipes.common.data.rows import BrokenRow
from recipes.common.text.turns import REASONING_FIELDS, Message, as_json, message

type Apply = Callable[[list[Message], Any, bool], str]
QUESTION, ANSWER = message("user", "A"), message("assistant", "B")
CALL_ID = "call00000"  # Mistral's templates insist on nine letters or digits
SCHEMA = frozendict(type="object", properties={"probe_key": {"type": "string", "description": "C"}}, required=[])


def call_turn(*names: str, call_id: str = CALL_ID) -> Message:
    functions = [{"name": name, "arguments": {"probe_key": "probe_value"}} for name in names]
    return message("assistant", "") | {
        "tool_calls": [{"type": "function", "id": call_id, "function": function} for function in functions]
    }


def result_turn(call_id: str = CALL_ID) -> Message:
    return message("tool", "probe_result") | {"tool_call_id": call_id, "name": "probe_name"}


def with_string_arguments(turn: Message) -> Message:
    def written(function: dict[str, Any]) -> dict[str, Any]:
        arguments = function["arguments"]
        return function | {"arguments": arguments if isinstance(arguments, str) else as_json(arguments)}

    return turn | {"tool_calls": [call | {"function": written(call["function"])} for call in turn["tool_calls"]]}


class Abilities:
    def __init__(self, apply: Apply) -> None:
        self.apply = apply

    def text(self, *turns: Message, tools: Any = None, for_answer: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self.apply([*turns], tools, for_answer)
        except BrokenRow:
            return ""

    def _shows(self, words: str, *turns: Message) -> bool:
        text = self.text(*(self.styled(turn) if "tool_calls" in turn else turn for turn in turns))
        return all(word in text for word in words.split())

    @cached_property
    def system(self) -> bool:
        return "probe_text" in self.text(message("system", "probe_text"), QUESTION, ANSWER)

    @cached_property
    def tools(self) -> bool:
        function = {"name": "probe_name", "description": "C", "parameters": dict(SCHEMA)}
        return "probe_name" in self.text(QUESTION, ANSWER, tools=[{"type": "function", "function": function}])

    @cached_property
    def reasoning_field(self) -> str | None:
        return self._field_shown(ANSWER) or (self.reasoning_field_of_calls if self.reasoning_frame else None)

    @cached_property
    def reasoning_frame(self) -> tuple[str, str] | None:
        """What stands around reasoning, in a template that shows it only before calls, as Gemma 4's does."""
        if not (field := self.reasoning_field_of_calls) or self._field_shown(ANSWER):
            return None
        header, caller = self.text(QUESTION, message("assistant", "probe_text")), self.styled(call_turn("probe_name"))
        header = header.partition("probe_text")[0]
        before, _, after = self.text(QUESTION, caller | {field: "probe_text"}).partition("probe_text")
        call = self.text(QUESTION, caller).removeprefix(header)
        return (
            (before[len(header) :], after[: -len(call)]) if before.startswith(header) and after.endswith(call) else None
        )

    @cached_property
    def reasoning_field_of_calls(self) -> str | None:
        return self._field_shown(call_turn("probe_name"))

    def _field_shown(self, turn: Message) -> str | None:
        return next(
            (key for key in REASONING_FIELDS if self._shows("probe_text", QUESTION, turn | {key: "probe_text"})), None
        )

    @cached_property
    def knows_think_tags(self) -> bool:
        """Whether it opens a <think> for the model, or reads the tags in an answer."""
        tagged = "<think>\nprobe_text\n</think>\n\nB"
        earlier = self.text(QUESTION, message("assistant", tagged), QUESTION, ANSWER)
        return "<think>" in self.text(QUESTION, for_answer=True) or tagged not in earlier

    @cached_property
    def _wants_string_arguments(self) -> bool:
        """Such a template refuses a mapping, or shows it as Python prints it."""
        text = self.text(QUESTION, call_turn("probe_name"))
        return "probe_value" not in text or "{'probe_key'" in text

    def styled(self, caller: Message) -> Message:
        return with_string_arguments(caller) if self._wants_string_arguments else caller

    @cached_property
    def calls(self) -> bool:
        return self._shows("probe_name probe_value", QUESTION, call_turn("probe_name"))

    @cached_property
    def text_beside_calls(self) -> bool:
        return self._shows("probe_name probe_text", QUESTION, call_turn("probe_name") | {"content": "probe_text"})

    @cached_property
    def reasoning_beside_text_and_calls(self) -> bool:
        turn = call_turn("probe_name") | {"content": "probe_text", str(self.reasoning_field_of_calls): "probe_thought"}
        return self._shows("probe_name probe_text probe_thought", QUESTION, turn)

    @cached_property
    def several_calls(self) -> bool:
        return self._shows("probe_name probe_other", QUESTION, call_turn("probe_name", "probe_other"))

    @cached_property
    def any_call_id(self) -> bool:
        return self._shows("probe_name", QUESTION, call_turn("probe_name", call_id="call_1"))

    @cached_property
    def result_after_call(self) -> bool:
        return self._shows("probe_result", QUESTION, call_turn("probe_name"), result_turn(), ANSWER)

    @cached_property
    def result_after_text(self) -> bool:
        return self._shows("probe_result", QUESTION, ANSWER, result_turn(), ANSWER)

    def uses(self, field: str) -> bool:
        """Whether a message field, given as role.field, changes what is rendered."""
        role, _, key = field.partition(".")
        turns = [message("system", "C")] * (role == "system") + [QUESTION, ANSWER]
        turns += [result_turn(), ANSWER] * (role == "tool")
        return self.text(*turns) != self.text(*(t | {key: "probe_text"} if t["role"] == role else t for t in turns))
