"""Keeps a checked script from changing older files, and from writing any once it trains.

Such writes go to a mirror in the scratch folder, where the script can still read, rename and remove
them. New files from before the first step are real: they may be downloads, for native code to read.
Those that are still open then are logs, which fill with placeholders, and so go at the end.
"""

import builtins
import collections
import contextlib
import functools
import io
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterator
from os import lstat, stat
from pathlib import Path
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, Self

_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm/))/")
# NumPy maps whole data sets with "r+" by default, only to read them.
_LARGEST_COPIED = 64 << 20
_MOST_REMOVALS = 1000


class Files:
    def __init__(self, scratch: Path) -> None:
        self.withheld: dict[str, None] = {}
        self._has_trained = False
        self._scratch = scratch
        self._caches = _cache_prefixes()
        # What this replica has really made, and how often it believes that it has removed a path.
        self._own: set[Path] = set()
        self._spared: collections.Counter[Path] = collections.Counter()
        self._streams: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        def wrap(owner: Any, names: str, wrapper: Callable[..., Any]) -> None:
            for name in names.split():
                real = getattr(owner, name)
                wrapped = functools.partial(wrapper, real)
                setattr(owner, name, functools.update_wrapper(wrapped, real))

        wrap(io, "open", self._open)
        builtins.open = io.open
        wrap(os, "open", self._open_descriptor)
        wrap(os, "stat lstat chmod utime listxattr getxattr setxattr", self._inspect)
        wrap(os, "listdir", self._list_names)
        wrap(os, "scandir", self._list_entries)
        wrap(os, "mkdir", self._make_folder)
        wrap(os, "link symlink", self._link)
        wrap(os, "rename replace", self._rename)
        wrap(os, "remove unlink rmdir", self._remove)
        wrap(shutil, "rmtree", self._remove)

    def begin_training(self) -> None:
        self._has_trained = True
        while self._streams:
            stream, whole = self._streams.popitem()
            if not stream.closed:
                self.withheld[os.fsdecode(stream.name)] = None
                self._write_down("logs", whole)

    def clean_up(self) -> None:
        """Removes the replicas' logs and empty folders. For their launcher, after they end."""
        for journal, remove in ("logs", os.remove), ("folders", os.rmdir):
            with contextlib.suppress(FileNotFoundError):
                for path in sorted((self._scratch / journal).read_bytes().split(b"\0"))[::-1]:
                    with contextlib.suppress(OSError):
                        remove(path)

    def for_writing(self, path: Any) -> Any:
        """Its place in the mirror, whatever the time."""
        if not (whole := self._whole(path)):
            return path
        if not S_ISDIR(_mode(whole)):
            self.withheld[os.fsdecode(path)] = None
        mirrored = self._mirrored(whole)
        mirrored.parent.mkdir(parents=True, exist_ok=True)
        return str(mirrored)

    def for_reading(self, path: Any) -> Any:
        whole = self._whole(path)
        mode = whole and _mode(self._mirrored(whole))
        if not whole or not mode or (S_ISDIR(mode) and _exists(whole)):
            return path
        return str(self._mirrored(whole))

    def _whole(self, path: Any) -> Path | None:
        """None for what is no path, and for what needs no guard."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        is_free = f"{whole}/".startswith((f"{self._scratch}/", *self._caches))
        return None if is_free or _SYSTEM.match(whole) else Path(whole)

    def _mirrored(self, whole: Path) -> Path:
        return Path(f"{self._scratch}/files{whole}")

    def _write_down(self, journal: str, whole: Path) -> None:
        with open(self._scratch / journal, "ab") as file:
            file.write(os.fsencode(whole) + b"\0")

    def _is_older(self, whole: Path) -> bool:
        """A link may lead from what is this replica's own to what is not."""
        for each in whole, *whole.parents:
            if each != whole and S_ISLNK(_mode(each, lstat)):
                break
            if each in self._own:
                return False
        return _exists(whole)

    def _spare(self, whole: Path) -> None:
        self._spared[whole] += 1
        if self._spared[whole] > _MOST_REMOVALS:
            raise RuntimeError(
                f"The script keeps removing {whole}, which is older than the check and so stays. "
                "Give the script an empty folder for its output."
            )

    def _seems_removed(self, whole: Path) -> bool:
        return any(each in self._spared for each in (whole, *whole.parents)) and self._is_older(
            whole
        )

    def _holds_older_data(self, path: Any) -> bool:
        """Lock files are empty, and must stay real."""
        whole = self._whole(path)
        if not whole or not S_ISREG(_mode(whole)) or not stat(whole).st_size:
            return False
        return self._is_older(whole) or _is_link(whole)

    def _for_changing(self, path: Any, keeps_contents: bool) -> Any:
        source, target = self.for_reading(path), self.for_writing(path)
        if keeps_contents and source != target and _mode(source):
            # Other replicas must not see half of it.
            os.replace(shutil.copyfile(source, f"{target}.{os.getpid()}"), target)
        return target

    def _for_updating(self, path: Any) -> Any:
        if self._holds_older_data(path) and stat(path).st_size <= _LARGEST_COPIED:
            return self._for_changing(path, keeps_contents=True)
        return self.for_reading(path)

    def _withholds(self, path: Any) -> bool:
        whole = self._whole(path)
        return bool(
            whole and (self._has_trained or self._is_older(whole) or _exists(self._mirrored(whole)))
        )

    def _note_if_new(self, path: Any) -> None:
        if (whole := self._whole(path)) and not _exists(whole):
            self._own.add(whole)

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode:
            file = self._for_updating(file) if "+" in mode else self.for_reading(file)
        elif not self._withholds(file) and not self._holds_older_data(file):
            self._note_if_new(file)
            stream = real(file, mode, *args, **kwargs)
            if (whole := self._whole(file)) in self._own and S_ISREG(_mode(whole, lstat)):
                self._streams[stream] = whole
            return stream
        elif S_ISREG(_mode(file)) or not _mode(file):  # Neither a pipe nor tempfile's folder.
            file = self._for_changing(file, keeps_contents="a" in mode)
        return real(file, mode, *args, **kwargs)

    def _open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        """Locks and temporary files are made this way, and must be real."""
        if kwargs.get("dir_fd") is None:
            if not flags & (os.O_WRONLY | os.O_RDWR) or flags & os.O_EXCL:
                path = self.for_reading(path)
            elif flags & os.O_TRUNC and self._holds_older_data(path):
                path, flags = self.for_writing(path), flags | os.O_CREAT
            else:
                path = self._for_updating(path)
            if flags & os.O_CREAT:
                self._note_if_new(path)
        return real(path, flags, *args, **kwargs)

    def _inspect(self, real: Any, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_relative = kwargs.get("dir_fd") is not None
        return real(path if is_relative else self.for_reading(path), *args, **kwargs)

    def _list_entries(self, real: Any, path: Any = ".") -> Any:
        """What the script believes is there: with what it has written, less what it has removed."""
        whole = self._whole(path) if not isinstance(path, bytes) else None
        if not whole or not (self._spared or _exists(self._mirrored(whole))):
            return real(path)
        found = list(real(self.for_reading(path)))
        entries = {each.name: each for each in found if not self._seems_removed(whole / each.name)}
        if S_ISDIR(_mode(mirrored := self._mirrored(whole))):
            entries = {each.name: each for each in real(mirrored)} | entries
        return _Listing(iter(entries.values()))

    def _list_names(self, real: Any, path: Any = ".") -> Any:
        if isinstance(path, bytes) or not self._whole(path):
            return real(path)
        return [each.name for each in os.scandir(path)]

    def _make_folder(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        whole = self._whole(path) if kwargs.get("dir_fd") is None else None
        if whole and self._seems_removed(whole):
            self._mirrored(whole).mkdir(parents=True, exist_ok=True)
            return
        if whole and not _exists(whole.parent) and _exists(self._mirrored(whole.parent)):
            real(self._mirrored(whole), *args, **kwargs)
            return
        real(path, *args, **kwargs)
        if whole:
            self._own.add(whole)
            self._write_down("folders", whole)

    def _link(self, real: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """Not in the mirror, since a write could follow it out."""
        if self._withholds(dst):
            self.withheld[os.fsdecode(dst)] = None
        else:
            self._note_if_new(dst)
            real(src, dst, *args, **kwargs)

    def _rename(self, real: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        """A save by way of a temporary name must not replace the real file either."""
        whole = self._whole(src)
        if whole and _exists(mirrored := self._mirrored(whole)):
            self.withheld.pop(os.fsdecode(src), None)
            self._move_to_mirror(mirrored, dst)
            self._remove(shutil.rmtree if S_ISDIR(_mode(whole)) else os.remove, src)
        elif whole and self._is_older(whole):
            self._spare(whole)
        elif not self._withholds(dst):
            self._note_if_new(dst)
            real(src, dst, **kwargs)
        elif _exists(src):  # It is absent if a save that was skipped should have made it.
            self._move_to_mirror(src, dst)

    def _move_to_mirror(self, source: Any, target: Any) -> None:
        if (mirrored := self.for_writing(target)) is not target:
            if S_ISLNK(_mode(source, lstat)):  # A write could follow it out of the mirror.
                os.remove(source)
                return
            shutil.rmtree(mirrored, ignore_errors=True)
        shutil.move(source, mirrored)

    def _remove(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Older checkpoints stay, since no new one takes their place."""
        if not (whole := self._whole(path)) or kwargs.get("dir_fd") is not None:
            real(path, *args, **kwargs)
            return
        if _exists(mirrored := self._mirrored(whole)):
            real(mirrored, *args, **kwargs)
        if self._is_older(whole):
            self._spare(whole)
        elif _exists(whole):
            real(path, *args, **kwargs)


class _Listing:
    """Stands for what `os.scandir` returns."""

    def __init__(self, entries: Iterator[os.DirEntry[str]]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _cache_prefixes() -> tuple[str, ...]:
    """Not the whole of HF_HOME or TORCH_HOME, which may be a disk that holds checkpoints too."""

    def folder(variable: str, default: str) -> str:
        return os.path.abspath(os.path.expanduser(os.environ.get(variable) or default))

    home = folder("XDG_CACHE_HOME", "~/.cache")
    hugging_face = folder("HF_HOME", f"{home}/huggingface")
    hub = folder("HF_HUB_CACHE", f"{hugging_face}/hub")
    prefixes = [
        *(f"{hub}/{start}" for start in ("models--", "datasets--", ".locks/")),
        *(f"{hugging_face}/{name}/" for name in ("modules", "xet")),
        folder("HF_DATASETS_CACHE", f"{hugging_face}/datasets") + "/",
        folder("TORCH_HOME", f"{home}/torch") + "/hub/",
    ]
    return tuple(each for each in prefixes if not f"{os.getcwd()}/".startswith(each))


def _is_link(path: Path) -> bool:
    status = lstat(path)
    return S_ISLNK(status.st_mode) or status.st_nlink > 1


def _mode(path: Any, look: Any = stat) -> int:
    """Of the real file, or 0 if there is none."""
    try:
        return int(look(path).st_mode)
    except (OSError, ValueError):
        return 0


def _exists(path: Any) -> bool:
    return bool(_mode(path, lstat))
