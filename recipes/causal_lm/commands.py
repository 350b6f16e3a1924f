"""The `evaluate` command."""

from launcher import console
from launcher.runtime.world import World
from launcher.storage import write_json
from recipes.causal_lm.data.load import find_text, read_corpus, whole_blocks
from recipes.causal_lm.settings import EvaluateSettings
from recipes.causal_lm.task import measure
from recipes.common.data.sources import check_not_input
from recipes.common.model.likelihood import most_tokens
from recipes.common.model.saved import LanguageRecord, SavedModel


def evaluate(settings: EvaluateSettings, world: World) -> None:
    sources = find_text([settings.file], "test")
    check_not_input(sources, settings.output)
    saved = SavedModel.of(settings.run, LanguageRecord)
    encoder, length = saved.encoder(), saved.details.max_length
    corpus = read_corpus(sources, "test", settings.data, encoder, settings.cache_dir)
    blocks, backbone = whole_blocks(corpus, length, saved.details.overlap), saved.for_command(settings, world)
    passes = backbone.pass_runner(world, most_tokens(backbone.spec.base, length))
    metrics = measure(backbone, blocks, encoder, passes, "") | {"tokens": int(blocks.targets.sum())}
    console.show_table(["result", "value"], metrics.items())
    if settings.output and world.is_main:
        write_json(settings.output, metrics)
