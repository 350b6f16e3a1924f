"""A reward model as the `Judge` of `generate --reward`."""

from collections.abc import Sequence

from launcher.errors import UserError
from launcher.runtime.world import World
from recipes.common.data.rows import BrokenRow
from recipes.common.generation.judging import Scores
from recipes.common.generation.settings import GenerateSettings
from recipes.common.text.messages import Chat
from recipes.reward.model import RewardModel
from recipes.reward.settings import ScoringSettings


class RewardJudge:
    def __init__(self, settings: GenerateSettings, world: World) -> None:
        assert settings.reward
        scoring = ScoringSettings(run=settings.reward, precision=settings.precision, cache_dir=settings.cache_dir)
        self.model = RewardModel.for_command(scoring, world, lazily=True)
        if self.model.scores_steps:
            raise UserError(f"{settings.reward} scores steps, and --reward needs a model of whole answers. Name one.")

    def __call__(self, rows: Sequence[Sequence[Chat]]) -> list[Scores | BrokenRow]:
        model = self.model
        encoded = model.rows.encode(rows, together=False) if rows else []
        outputs = iter(model.outputs([text for texts in encoded if isinstance(texts, list) for text in texts]))
        return [
            Scores([model.rewards(next(outputs))[-1] for _ in texts], any(text.truncated for text in texts))
            if isinstance(texts, list)
            else texts
            for texts in encoded
        ]
