"""Answers for a reader: to one prompt, or in a chat. A single answer is shown as it is written."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import replace

import torch
lazy from transformers import TextStreamer

from launcher import console
from launcher.errors import UserError
from launcher.runtime.cuda import release_memory
from recipes.common.data.rows import BrokenRow
from recipes.common.generation.answering import Answerer
from recipes.common.generation.judging import Judge, answered
from recipes.common.generation.prompts import Prompt, Prompter, asked
from recipes.common.model.backbone import Backbone
from recipes.common.text.messages import Chat
from recipes.common.text.turns import Message, message


def _streamed(answerer: Answerer, prompt: Prompt) -> str:
    streamer = TextStreamer(answerer.prompter.encoder.tokenizer, skip_special_tokens=True)
    if prompt.is_text:  # decoded together with its continuation, the prompt keeps the space between them
        streamer.put(torch.from_numpy(prompt.ids))
    ((answer,),) = answerer([prompt], listener=lambda token: streamer.put(torch.tensor([token])))
    streamer.end()
    return answer.text


def _show(answerer: Answerer, prompt: Prompt, judge: Judge | None) -> str:
    """Returns the best answer, or with no judge the first."""
    if answerer.settings.n == 1 and not judge:
        return _streamed(answerer, prompt)
    texts = [answer.text for answer in answerer([prompt])[0]]
    scores = judge([answered(prompt.chat, texts)])[0] if judge else None
    if isinstance(scores, BrokenRow):
        raise UserError(f"The reward model cannot read this conversation: {scores}.")
    for index, text in enumerate(texts):
        mark = f", reward {scores.values[index]:.4g}{', the best' * (index == scores.best)}" if scores else ""
        console.say(f"Answer {index + 1}{mark}:\n{text}\n")
    if scores and scores.truncated:
        console.say("The conversation is longer than the reward model reads, so it was cut for scoring.")
    return texts[scores.best if scores else 0]


def answer_once(prompter: Prompter, load: Callable[[], Answerer], judge: Judge | None) -> None:
    settings = prompter.settings
    try:
        prompt = prompter.prompt(0, asked(settings.prompt or ""))
    except BrokenRow as error:
        raise UserError(f"Cannot answer: {error}. Change --prompt.") from error
    answerer = load()
    if settings.compare:
        console.say("Fine-tuned:")
    _show(answerer, prompt, judge)
    if settings.compare:
        spec, world = replace(answerer.backbone.spec, tuning="frozen", trained_tokens=()), answerer.world
        del answerer
        release_memory()
        console.say("\nBase model:")
        _show(Answerer(Backbone(spec, world.device), prompter, settings, world), prompt, judge)


def converse(answerer: Answerer, judge: Judge | None) -> None:
    console.warn("Each line is a turn. /new forgets the conversation, and Ctrl-D ends it.")
    history: list[Message] = []
    for number in itertools.count():
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip() == "/new":
            history = []
        elif line.strip():
            turns = [*history, message("user", line.removesuffix("\n"))]
            try:
                prompt = answerer.prompter.prompt(number, Chat(turns))
            except BrokenRow as error:
                console.warn(f"Cannot answer: {error}. Type /new to start again.")
            else:
                history = [*turns, message("assistant", _show(answerer, prompt, judge))]
