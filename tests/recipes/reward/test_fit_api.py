import json

import pandas as pd
from helpers import REWARD, here, read_rows

from recipes.reward import RewardModel


def test_fit_and_evaluate_give_what_the_commands_give(llama, pairs, tmp_path):
    rows = read_rows(pairs)
    model = RewardModel.fit(rows[:30], model={"name": llama}, precision="fp32", output_dir=tmp_path / "run")
    figures = model.evaluate(pd.DataFrame(rows[30:]))
    here(REWARD, "evaluate", tmp_path / "run", figures["file"], "--output", tmp_path / "figures.json")
    written = json.loads((tmp_path / "figures.json").read_text())
    assert figures.keys() == written.keys() and figures["accuracy"] == written["accuracy"]
    other = RewardModel.load(tmp_path / "run")
    assert model.score("Who?", ["yes", "no"]) == other.score("Who?", ["yes", "no"])
    assert (model.__name__, other.__name__, model.__name__) == ("reward_model", "reward_model_2", "reward_model")
    del model
    assert RewardModel.load(tmp_path / "run").__name__ == "reward_model"
