"""Reads the text that finetune.py trains on."""

import codecs
import sys
from pathlib import Path
from pydoc_data.topics import topics

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """A file's text, or Python's manual. Exits with one line if the file will not do."""
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
        marked = (name for mark, name in MARKS.items() if data.startswith(mark))
        encoding = encoding or next(marked, "utf-8")
        text = data.decode(encoding)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except LookupError:
        sys.exit(f"There is no encoding named {encoding}. Try utf-8, utf-16 or latin-1.")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path} is not {encoding}, at line {line}. Name its --encoding, such as cp1252.")
    if "\0" in text:
        sys.exit(f"{path} holds zero bytes. If it is text, name its --encoding, such as utf-16-le.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        sys.exit(f"{path} is empty.")
    return text
