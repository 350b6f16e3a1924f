import os
import stat
import threading

import pytest
from helpers import REWARD, assert_same_weights, train

from launcher import cache
from launcher.storage import atomic
from recipes.common.data.arrays import cached_arrays


def write(path, text):
    with atomic(path) as draft:
        draft.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path, mode):
    write(tmp_path / "real", "old")
    (tmp_path / "real").chmod(mode)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == mode


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write, args=(pipe, "rows")).start()
    assert pipe.read_text() == "rows" and pipe.is_fifo()


def test_clearing_keeps_what_is_in_use(tmp_path):
    arrays = cached_arrays(tmp_path, "a" * 32, "", {"x": "i4"}, int, lambda writer: writer.append(x=[1, 2]) or 0)
    cache.clear(tmp_path)
    assert len(cache.entries(tmp_path)) == 1
    del arrays
    cache.clear(tmp_path)
    assert not cache.entries(tmp_path)


@pytest.mark.parametrize("pattern", ["features/*/layer-4*", "tokens/*/labels", "tokens/*/about.json"])
def test_a_damaged_cache_file_of_the_right_size_is_not_used(pattern, llama, pairs, tmp_path, capsys):
    flags = ["--model.name", llama, "--data.train", pairs, "--cache_dir", tmp_path]
    train(REWARD, tmp_path / "first", *flags)
    content = bytearray((path := next(tmp_path.glob(pattern))).read_bytes())
    content[-5] ^= 0x40
    path.write_bytes(content)
    train(REWARD, tmp_path / "second", *flags)
    assert "are damaged" in capsys.readouterr().out
    assert_same_weights(tmp_path / "first", tmp_path / "second", 1e-5)
