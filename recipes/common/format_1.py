"""How the first runs fingerprinted their data, so that one of them can still be checked and resumed."""

from collections.abc import Mapping, Sequence
from typing import Any

from launcher import private_apis
from launcher.storage import digest
from recipes.common.data.sources import DataSet, Source
from recipes.common.text.clock import CLOCK
from recipes.common.text.encoder import Encoder

FIXED_DATE = '{%- set date_string = "26 Jul 2024" %}'
READING = ("columns", "encoding", "max_rows", "skip_broken")


def _source(source: Source) -> str:
    return private_apis.data_set_version(source.table) if isinstance(source, DataSet) else source.fingerprint


def _encoder(encoder: Encoder) -> str:
    template = encoder.tokenizer.chat_template
    if isinstance(template, str):
        template = CLOCK.sub("", template, 1)
        if "strftime_now" in template and "date_string" in template:
            template = FIXED_DATE + template.removeprefix(FIXED_DATE)
    return digest(encoder.backend.to_str(), template, encoder.tokenizer.special_tokens_map)


def feedback_inputs(
    sources: Mapping[str, Sequence[Source]], data: Any, encoder: Encoder, limits: Sequence[Any], attributes: list[str]
) -> dict[str, str]:
    """`limits` are the maximum length, the truncation and the vocabulary."""
    reading = {name: getattr(data, name) for name in (*READING, "verdicts", "attributes", "margin")}
    encoding = [_encoder(encoder), *limits]
    return {
        f"{split} data": digest(
            "reward", 1, [*map(_source, found)], reading, encoding, None if split == "train" else attributes
        )
        for split, found in sources.items()
    }


def text_inputs(sources: Mapping[str, Sequence[Source] | str], data: Any, encoder: Encoder) -> dict[str, str]:
    reading, inputs = {name: getattr(data, name) for name in (*READING, "document")}, {}
    for split in ("train", "validation", "test"):
        found = sources.get(split, sources["train"])
        content = found if isinstance(found, str) else [(source.name, _source(source)) for source in found]
        inputs[f"{split} data"] = digest("causal_lm", 1, content, reading, _encoder(encoder))
    return inputs
