from launcher.recipe import Command, Recipe
from recipes.common.generation.commands import language_commands
from recipes.dpo.settings import DpoSettings, EvaluateSettings

RECIPE = Recipe(
    name="dpo",
    settings=DpoSettings,
    train="recipes.dpo.train:align_language_model",
    commands={
        "evaluate": Command(EvaluateSettings, "recipes.dpo.evaluate:evaluate", ("run", "file")),
        **language_commands(judge="recipes.reward.commands.judge:RewardJudge"),
    },
)

if __name__ == "__main__":
    RECIPE.main()
