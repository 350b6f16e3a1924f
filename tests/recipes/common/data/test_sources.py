import datasets
import pytest
from helpers import CAUSAL, REWARD, here, train

from launcher.errors import UserError
from recipes.causal_lm.data.documents import TEXT_SUFFIXES
from recipes.common.data.sources import File, check_not_input, find_sources


def found(folder, names, split, pattern=""):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    sources = find_sources([f"{folder}/{pattern}"], split, TEXT_SUFFIXES)
    return " ".join(str(source.path.relative_to(folder)) for source in sources)


@pytest.mark.parametrize(
    ("names", "trained", "tested"),
    [
        ("train/a.jsonl test/a.jsonl", "train/a.jsonl", "test/a.jsonl"),
        ("train/train-0.jsonl test/train-0.jsonl", "train/train-0.jsonl", "test/train-0.jsonl"),
        *(
            (f"a.jsonl {name}.jsonl", "a.jsonl", f"{name}.jsonl")
            for name in ("tests/a", "testData", "pairsTest", "held_out", "hold-out")
        ),
        ("pairs.jsonl test.jsonl", "pairs.jsonl", "test.jsonl"),
        ("a_train.csv a-Test.csv contest.csv a.dev.csv", "a_train.csv contest.csv", "a-Test.csv"),
        (
            "data/train_prefs-0.parquet data/val_prefs-0.parquet",
            "data/train_prefs-0.parquet",
            "data/val_prefs-0.parquet",
        ),
        ("test-plan.md wiki.test.txt wiki.train.txt", "test-plan.md wiki.train.txt", "wiki.test.txt"),
        ("a.jsonl b.jsonl", "a.jsonl b.jsonl", "a.jsonl b.jsonl"),
        ("test.jsonl", "test.jsonl", "test.jsonl"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*.*"])
def test_a_folder_or_glob_gives_one_split(names, trained, tested, pattern, tmp_path):
    assert (found(tmp_path, names, "train", pattern), found(tmp_path, names, "test", pattern)) == (trained, tested)


def test_a_missing_split_is_not_filled_with_another(tmp_path):
    with pytest.raises(UserError, match="no validation split"):
        found(tmp_path, "pairs.jsonl test.jsonl", "validation")


def test_a_data_set_saved_again_gives_its_new_labels(llama, tmp_path):
    def saved(labels):
        table = datasets.Dataset.from_dict({"text": [f"row {n}" for n in range(8)], "label": labels})
        table._fingerprint = "0" * 16  # as a fixed new_fingerprint, or an edit in place, leaves it
        table.save_to_disk(tmp_path / "set/train")
        table.select([0]).save_to_disk(tmp_path / "set/test")
        flags = ["--model.name", llama, "--data.train", tmp_path / "set", "--data.validation", "none"]
        assert train(REWARD, tmp_path / "run", *flags, "--overwrite")["data"]["rows_used"] == 8
        return (tmp_path / "run/model/head.safetensors").read_bytes()

    assert saved([True, False] * 4) != saved([False, True] * 4)


@pytest.mark.parametrize("program", [REWARD, CAUSAL])
def test_a_run_names_an_encoding_that_is_not_utf8_also_from_the_cache(program, llama, tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(("text,label\n" + "Die Vögel fliegen über die Straße,1\n" * 9).encode("cp1252"))
    for _ in range(2):
        here(program, "--model.name", llama, "--data.train", tmp_path / "a.csv", "--dry_run")
        assert "read as Windows-1252" in capsys.readouterr().out


@pytest.mark.parametrize("rare", ["€", "\u200b", "™", "é", "→"])
def test_utf8_is_never_taken_for_another_encoding(rare, tmp_path):
    for text in (f"It costs {rare}0.\n" * 50, rare + "All the rest is plain.\n" * 1000):
        (tmp_path / "a.txt").write_text(text)
        with File(tmp_path / "a.txt").open(None) as file:
            assert file.read() == text


def test_a_folder_is_refused_as_output_before_any_work(tmp_path):
    with pytest.raises(UserError, match="is a folder"):
        check_not_input([], tmp_path)
