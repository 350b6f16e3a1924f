"""Opening text as people save it."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from launcher.errors import UserError

SAMPLE_BYTES = 2**24
UTF8_SEQUENCE = re.compile(rb"[\xc2-\xf4][\x80-\xbf]+")
ENCODING_FIX = "Name its encoding, as in --data.encoding shift_jis, or save it as UTF-8."


def _open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _detect_encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        sample = file.read(SAMPLE_BYTES + 2)
    if len(sample) > SAMPLE_BYTES:
        sample = sample[: _whole_characters(sample)]
    match = from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is binary, or not UTF-8, UTF-16 or Windows-1252 text. {ENCODING_FIX}")
    if match.encoding == "cp1252" and len(UTF8_SEQUENCE.findall(sample)) > sample.decode(errors="replace").count(
        "\ufffd"
    ):
        return "utf_8"  # damaged UTF-8: reading it will name the bad byte, where Windows-1252 would garble every umlaut
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def _whole_characters(sample: bytes) -> int:
    """A length near the sample's end that splits neither a UTF-8 sequence nor a UTF-16 surrogate pair."""
    for end in range(SAMPLE_BYTES, SAMPLE_BYTES - 1000, -2):
        if sample[end] & 0xC0 != 0x80 and not any(0xDC <= byte <= 0xDF for byte in sample[end : end + 2]):
            break
    return end


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """The file's text with plain newlines. Faults met while it is read become errors that name the file."""
    try:
        encoding = encoding or _detect_encoding(path)
        with _open_bytes(path) as binary:
            try:
                text = io.TextIOWrapper(binary, encoding)  # type: ignore[type-var]
            except LookupError:
                raise UserError(f"--data.encoding {encoding} is not known. Try utf-8, cp1251 or shift_jis.") from None
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text throughout ({error}). {ENCODING_FIX}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error, csv.Error) as error:
        raise UserError(f"{path} is damaged or cut off ({error}). Save or download it again.") from error
