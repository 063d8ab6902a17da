"""Reads the text that finetune.py trains on."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

from charset_normalizer import from_bytes


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """A file's text, or Python's manual. Exits with one line if the file will not do."""
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
        guess = None if encoding else from_bytes(data).best()
        text = data.decode(encoding) if encoding else str(guess)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except LookupError:
        sys.exit(f"There is no encoding named {encoding}. Try utf-8, utf-16 or latin-1.")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path} is not {encoding}, at line {line}. Name its --encoding, such as cp1252.")
    if (not encoding and guess is None) or "\0" in text:
        sys.exit(f"{path} does not look like text. If it is, name its --encoding, such as utf-16.")
    if guess is not None and not guess.encoding.startswith(("ascii", "utf")):
        print(f"Reading {path} as {guess.encoding}. --encoding overrules that.", file=sys.stderr)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        sys.exit(f"{path} is empty.")
    return text
