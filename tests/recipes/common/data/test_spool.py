import tempfile

import pytest

from launcher.errors import UserError
from recipes.common.data.rows import SpelledFloat
from recipes.common.data.spool import Spool


def test_items_come_back_in_order_and_numbers_keep_their_spelling():
    with Spool() as spool:
        for item in ([SpelledFloat("1.50")], None, "last"):
            spool.append(item)
        (number,), *others = spool
    assert (number, number.spelling, others) == (1.5, "1.50", [None, "last"])


def test_a_full_disk_names_the_remedy(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(UserError, match="No space left.*TMPDIR"), Spool() as spool:
        spool.append("row")
