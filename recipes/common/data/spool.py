"""Results that wait on the disk for a later pass, so that memory does not grow with the input."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Self, cast

from launcher.errors import UserError


class Spool[T]:
    """Append all the items, and then iterate, or fetch them by the places that `append` gave."""

    def __enter__(self) -> Self:
        self.file, self.count = tempfile.TemporaryFile(), 0
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # after a write that failed, closing tries it again
            self.file.close()

    def append(self, item: T) -> int:
        start = self.file.tell()
        try:
            pickle.dump(item, self.file)
            self.file.flush()
        except OSError as error:
            place = tempfile.gettempdir()
            raise UserError(f"The rows cannot wait in {place}: {error}. Set TMPDIR to a folder with room.") from error
        self.count += 1
        return start

    def at(self, place: int) -> T:
        self.file.seek(place)
        return cast(T, pickle.load(self.file))

    def __iter__(self) -> Iterator[T]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.count))
