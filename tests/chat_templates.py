"""Chat templates written for these tests, each with the habits of one family of models, and conversations for them."""

import functools
import json
import re

from tiny_models import build_tokenizer

from recipes.common.text.encoder import Encoder

LAST_QUESTION = (
    "{% set at = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set at.last = loop.index0 %}{% endif %}{% endfor %}"
)
ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% endfor %}"
)
THOUGHT = (
    "{% set parts = m.content.split('</think>') if m.reasoning_content is undefined else [m.content] %}"
    "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}"
)
TEMPLATES = {
    # Trims, knows no reasoning, takes one call a turn, and drops the text beside it.
    "llama3": (
        "<s>{% if tools %}<|head|>system<|body|>{{ tools | tojson }}<|eot|>{% endif %}"
        "{% for m in messages %}<|head|>{{ m.role }}<|body|>{% if m.tool_calls %}"
        "{% if m.tool_calls[1:] %}{{ raise_exception('one call at a time') }}{% endif %}"
        "{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"
    ),
    # Reads think tags, and keeps reasoning only after the last question.
    "qwen3": (
        LAST_QUESTION + "{% if tools %}<|im|>system {{ tools | tojson }}<|eot|>{{ '\n' }}{% endif %}"
        "{% for m in messages %}<|im|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}" + THOUGHT
        + "{% if loop.index0 > at.last %}<think>{{ thought | trim }}</think>{% endif %}{{ parts[-1] }}"
        "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}<|eot|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im|>assistant{{ '\n' }}{% endif %}"
    ),
    # Has no system turn, wants ids of nine characters, and lists the tools before the last question.
    "mistral": (
        ALTERNATES + LAST_QUESTION + "<s>{% for m in messages %}{% if m.role == 'user' %}"
        "{% if tools and loop.index0 == at.last %}<|tools|>{{ tools | map(attribute='function') | list | tojson }}"
        "{% endif %}<|inst|>{{ m.content }}<|go|>{% elif m.tool_calls %}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "<|calls|>{{ c.function | tojson }}{% endfor %}</s>{% elif m.role == 'tool' %}"
        "{% if m.tool_call_id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "<|result|>{{ m.content }}{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
    ),
    # Knows only two speakers.
    "gemma3": (
        "<s>{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}<|im|>{{ m.role }} {{ m.content | trim }}<|eot|>"
        "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im|>assistant{% endif %}"
    ),
    # A result stands inside the model's turn, only calls show reasoning, and a prompt ends with an empty thought.
    "gemma4": (
        LAST_QUESTION + "<s>{{ tools | tojson if tools }}{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ '<|result|>' if loop.previtem.role == 'tool' }}"
        "{{ m.name }}={{ m.content }}<|done|>"
        "{% else %}{% if loop.first or loop.previtem.role != 'tool' %}<|im|>{{ m.role }}:{% endif %}"
        "{% if m.reasoning and m.tool_calls and loop.index0 > at.last %}<|thought|>{{ m.reasoning }}<|done|>"
        "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<|calls|>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        " {{ k }}={{ v }}{% endfor %}{% endfor %}{{ '<|result|>' if m.tool_calls else '<|eot|>\n' }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}"
        "<|im|>assistant:<|thought|><|done|>{% endif %}"
    ),
    # Channels, three end tokens, only a turn's first call, and no reasoning before a final answer.
    "gpt-oss": (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im|>{{ m.role }}{% if m.role == 'assistant' %}"
        "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('text or thinking') }}{% endif %}"
        "{% set thought = m.thinking or (m.content if m.tool_calls) %}"
        "{% if thought and not later | list and (m.tool_calls or loop.last) %}"
        "<|thought|>{{ thought }}<|eot|><|im|>assistant{% endif %}"
        "{% if m.tool_calls %} to {{ m.tool_calls[0].function | tojson }}<|call|>"
        "{% else %}<|final|>{{ m.content }}{{ '</s>' if loop.last else '<|eot|>' }}{% endif %}"
        "{% else %}<|body|>{{ m.content }}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im|>assistant{% endif %}"
    ),
    # No end token: the next speaker's token ends a turn.
    "glm": (
        LAST_QUESTION + "<s>{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|bot|>', 'tool': '<|result|>'}[m.role] }}"
        "{% if m.role == 'assistant' %}" + THOUGHT
        + "<think>{{ thought if loop.index0 > at.last }}</think>{{ parts[-1] | trim }}"
        "{% for c in m.tool_calls %}<call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        " {{ k }}={{ v }}{% endfor %}</call>{% endfor %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|bot|>{% endif %}"
    ),
    # Drops all reasoning, opens it in the prompt, and wants arguments as a string. Its markers are not special.
    "deepseek-r1": (
        "<s>{% for m in messages %}{% if m.role == 'assistant' %}<Bot>{% if m.tool_calls %}"
        "{% for c in m.tool_calls %}{{ '<|calls|>' + c.function.name + c.function.arguments }}{% endfor %}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}</s>"
        "{% else %}{{ {'user': '<User>', 'tool': '<|result|>'}.get(m.role, '') + m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<Bot><think>{{ '\n' }}{% endif %}"
    ),
}  # fmt: skip
WEATHER = {"name": "weather", "description": "Of a town.", "parameters": {"properties": {"town": {"type": "string"}}}}


@functools.cache
def encoder_like(family):
    tokenizer = build_tokenizer(TEMPLATES[family])
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>", TEMPLATES[family]))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<User>", "<Bot>"])
    return Encoder(tokenizer)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(town, id_=None):
    arguments = json.dumps({"town": town})
    return {"id": id_, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def result(content, id_=None):
    return {"role": "tool", "tool_call_id": id_, "content": content}
