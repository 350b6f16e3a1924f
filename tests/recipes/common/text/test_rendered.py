"""A conversation has the same tokens as messages, as rendered text and as a rollout, on any day."""

import chat_templates
import pytest
from tiny_models import TEMPLATE, build_tokenizer

from recipes.common.feedback.encoding import RowEncoder
from recipes.common.text.encoder import Encoder
from recipes.common.text.messages import Chat, message
from recipes.common.text.turns import REASONING

DATED = """{% macro today() %}Current date: {{ strftime_now("%d %B %Y") }}{% endmacro %}
<|turn|>system {{ today() }}</s>""" + TEMPLATE.removeprefix("{{ bos_token }}")
TEMPLATES = {
    "newline after the end": TEMPLATE,
    "no BOS": TEMPLATE.removeprefix("{{ bos_token }}"),
    "trims": TEMPLATE.replace("m.content", "m.content | trim"),
    "instructions": (
        "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role != 'assistant' "
        "else ' ' + m.content | trim + ' ' + eos_token }}{% endfor %}"
    ),
    "dated": DATED,
    "plain": None,
}


def ids(rows, text):
    return rows.encode([[text]], together=False)[0][0].ids.tolist()


@pytest.mark.parametrize("limit", [2000, 150])
@pytest.mark.parametrize("answer", ["Seven.", "Seven. \n", "word " * 20])
@pytest.mark.parametrize("name", TEMPLATES)
def test_messages_text_and_rollouts_are_the_same_tokens(name, answer, limit):
    rows = RowEncoder(Encoder(build_tokenizer(TEMPLATES[name])), limit, 500)
    policy = build_tokenizer(TEMPLATES[name]) if TEMPLATES[name] else rows.encoder.tokenizer  # its clock runs
    asked = [message("user", "old " * 90), message("assistant", "Yes."), message("user", "A prime?")]
    prompt = policy.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    written = answer if prompt.endswith("\n") else f" {answer}"
    chat = [*asked, message("assistant", answer)]
    forms = [policy.apply_chat_template(chat, tokenize=False), f"<s>{prompt}{written}</s></s>"]
    forms += [prompt + written + end for end in ("</s>", "")]
    forms.append(Chat([message("user", prompt), message("assistant", written)]))
    expected = ids(rows, Chat(chat))
    assert [rows.encoder.decode(ids(rows, form)) for form in forms] == [rows.encoder.decode(expected)] * len(forms)


@pytest.mark.parametrize("family", chat_templates.TEMPLATES)
def test_a_rollout_is_its_messages_under_templates_for_reasoning(family):
    encoder, asked = chat_templates.encoder_like(family), [message("user", "A prime?")]
    rows, prompt = RowEncoder(encoder, 2000, 600), encoder.render(Chat(asked), for_answer=True)
    plain = {"gpt-oss": "<|final|>Seven.", "gemma3": " Seven.", "mistral": " Seven."}.get(family, "Seven.")
    expected = encoder.decode(ids(rows, Chat([*asked, message("assistant", "Seven.")])))
    assert encoder.decode(ids(rows, prompt + plain)) == expected
    whole = encoder.render(Chat([*asked, message("assistant", "Seven.") | {REASONING: "Odd."}]))
    assert encoder.decode(ids(rows, whole)) == whole


def test_the_clock_stands_still_also_in_a_saved_tokenizer(tmp_path):
    encoder = Encoder(build_tokenizer(DATED))
    encoder.tokenizer.save_pretrained(tmp_path)
    saved = type(encoder.tokenizer).from_pretrained(tmp_path)
    assert "Current date: 26 July 2024" in saved.apply_chat_template([message("user", "Hi")], tokenize=False)
    assert Encoder(saved).tokenizer.chat_template == encoder.tokenizer.chat_template
