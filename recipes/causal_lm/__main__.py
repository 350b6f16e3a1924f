from launcher.recipe import Command, Recipe
from recipes.causal_lm.settings import CausalSettings, EvaluateSettings, GenerateSettings
from recipes.common.settings import ExportSettings

RECIPE = Recipe(
    name="causal_lm",
    settings=CausalSettings,
    train="recipes.causal_lm.train:train_language_model",
    commands={
        "evaluate": Command(EvaluateSettings, "recipes.causal_lm.commands:evaluate", ("run", "file")),
        "generate": Command(GenerateSettings, "recipes.causal_lm.commands:generate", ("run",), one_process=True),
        "export": Command(ExportSettings, "recipes.causal_lm.commands:export", ("run", "folder"), one_process=True),
    },
)

if __name__ == "__main__":
    RECIPE.main()
