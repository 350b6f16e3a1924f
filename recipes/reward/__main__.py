from pathlib import Path

from launcher.recipe import Command, Recipe
from recipes.common.settings import ExportSettings
from recipes.reward.settings import (
    AuditSettings,
    CompareSettings,
    EvaluateSettings,
    RewardSettings,
    ScoreSettings,
    SelectSettings,
    ServeSettings,
)

RECIPE = Recipe(
    name="reward",
    settings=RewardSettings,
    train="recipes.reward.train:train_reward_model",
    commands={
        "evaluate": Command(EvaluateSettings, "recipes.reward.commands.evaluate:evaluate", ("run", "file")),
        "compare": Command(CompareSettings, "recipes.reward.commands.compare:compare", ("run", "other", "file")),
        "audit": Command(AuditSettings, "recipes.reward.commands.audit:audit", ("run",)),
        "select": Command(SelectSettings, "recipes.reward.commands.select:select", ("run", "pool")),
        "score": Command(ScoreSettings, "recipes.reward.commands.score:score", ("run", "file")),
        "serve": Command(ServeSettings, "recipes.reward.commands.serve:serve", ("run",), one_process=True),
        "export": Command(ExportSettings, "recipes.reward.commands.export:export", ("run", "folder"), one_process=True),
    },
    presets=Path(__file__).parent / "presets",
    sweep=Path(__file__).parent / "sweeps" / "sample.yaml",
)

if __name__ == "__main__":
    RECIPE.main()
