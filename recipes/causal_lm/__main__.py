from launcher.recipe import Command, Recipe
from recipes.causal_lm.settings import CausalSettings, EvaluateSettings
from recipes.common.generation.commands import language_commands

RECIPE = Recipe(
    name="causal_lm",
    settings=CausalSettings,
    train="recipes.causal_lm.train:train_language_model",
    commands={
        "evaluate": Command(EvaluateSettings, "recipes.causal_lm.commands:evaluate", ("run", "file")),
        **language_commands(judge="recipes.reward.commands.judge:RewardJudge"),
    },
)

if __name__ == "__main__":
    RECIPE.main()
