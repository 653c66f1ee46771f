"""Diverts the script's changes to files into a scratch folder, where it can read them back.

No file that was there before is changed, moved or removed. Until training starts, new files are
really made, since logs and caches of data are often read by code that does not go through Python.
"""

import builtins
import errno
import io
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from .patches import Function

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Overlay:
    """The scratch folder, and the rule for what goes there."""

    def __init__(self, folder: str, free: Iterable[str]) -> None:
        self.folder = os.path.realpath(folder)
        self.free = tuple(os.path.join(os.path.realpath(each), "") for each in (folder, *free))
        self.sealed = False  # training has started
        self.made: set[str] = set()  # what the script really made before that
        self.lstat, self.mkdir, self.open = os.lstat, os.mkdir, builtins.open

    def install(self) -> None:
        """Take over Python's functions for files."""
        replacements: dict[str, Function] = {"open": self._os_open, "mkdir": self._mkdir}
        replacements |= {"listdir": self._listdir, "truncate": self._change}
        replacements |= dict.fromkeys(("stat", "access", "scandir"), self._read)
        replacements |= dict.fromkeys(("remove", "unlink", "rmdir", "chmod", "utime"), self._alter)
        replacements |= dict.fromkeys(("rename", "replace"), self._move)
        replacements |= dict.fromkeys(("link", "symlink"), self._link)
        for name, replacement in replacements.items():
            setattr(os, name, _routed(getattr(os, name), replacement))
        builtins.open = io.open = _routed(self.open, self._open)
        shutil.rmtree = _routed(shutil.rmtree, self._alter)

    def shadow(self, path: Any) -> str:
        """Return where a path lies in the scratch folder, and make its parents there."""
        if not self._guarded(path):
            return os.fsdecode(path)
        parent = ""
        for part in self._twin(path).split(os.sep)[:-1]:
            parent += part + os.sep
            if not self._mode(parent):
                with suppress(FileExistsError):
                    self.mkdir(parent)
        return self._twin(path)

    def readable(self, path: Any) -> Any:
        """Return the path at which the script's own version of a file or folder lies."""
        mode = self._mode(self._twin(path)) if self._guarded(path) else 0
        return self._twin(path) if mode and not (stat.S_ISDIR(mode) and self._mode(path)) else path

    def _guarded(self, path: Any) -> bool:
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        return not os.path.join(_whole(path), "").startswith(self.free)

    def _twin(self, path: Any) -> str:
        return os.path.join(self.folder, _whole(path).replace(":", "").lstrip(os.sep))

    def _mode(self, path: Any) -> int:
        try:
            return self.lstat(os.path.realpath(path)).st_mode
        except (OSError, ValueError):
            return 0

    def _may_change(self, path: Any) -> bool:
        """Say whether the real file is the script's to write."""
        if not self._guarded(path):
            return True
        if mode := self._mode(path):
            special = not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))  # such as /dev/null
            return special or (not self.sealed and _whole(path) in self.made)
        real_parent = self._mode(os.path.dirname(_whole(path)))
        if self.sealed or self._mode(self._twin(path)) or not real_parent:
            return False
        self.made.add(_whole(path))
        return True

    def _writable(self, path: Any, keeps_contents: bool) -> Any:
        if self._may_change(path):
            return path
        twin = self.shadow(path)
        if keeps_contents and stat.S_ISREG(self._mode(path)) and not self._mode(twin):
            with self.open(path, "rb") as old, self.open(twin, "wb") as new:
                shutil.copyfileobj(old, new)
        return twin

    def _open(self, call: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it calls os.open
            return call(file, mode, *args, **kwargs)
        file = self._writable(file, "w" not in mode) if set(mode) & set("wax+") else file
        return call(self.readable(file), mode, *args, **kwargs)

    def _os_open(self, call: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & _WRITING and not stat.S_ISDIR(self._mode(path)):
            path = self._writable(path, not flags & os.O_TRUNC)
        return call(self.readable(path), flags, *args, **kwargs)

    def _mkdir(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(path if self._mode(path) else self._writable(path, False), *args, **kwargs)

    def _change(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._writable(path, True), *args, **kwargs)

    def _read(self, call: Function, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        return call(self.readable(path), *args, **kwargs)

    def _listdir(self, call: Function, path: Any = ".") -> Any:
        names = call(self.readable(path))
        if self._guarded(path) and not isinstance(path, bytes) and self._mode(self._twin(path)):
            names += [name for name in call(self._twin(path)) if name not in names]
        return names

    def _alter(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        found = self.readable(path)
        # A link is the user's even if it leads to a file that is not.
        if not os.path.islink(found) and (not self._mode(found) or self._may_change(found)):
            return call(found, *args, **kwargs)
        return None if self._guarded(os.path.dirname(found)) else call(found, *args, **kwargs)

    def _move(self, call: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
        found = self.readable(src)
        if not self._mode(found):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), src)
        if not self._may_change(found):
            if not stat.S_ISDIR(self._mode(found)):
                return shutil.copyfile(found, self.shadow(dst))
            self.shadow(os.path.join(src, "any"))  # the folder stays; what was put in it moves
            found = self._twin(src)
        if found is src and self._may_change(dst):
            return call(src, dst, **kwargs)
        return (
            shutil.move(found, self.shadow(dst)) if found is src else call(found, self.shadow(dst))
        )

    def _link(self, call: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if self._guarded(dst) and (self.sealed or not self._may_change(dst)):
            return None  # a link in the scratch folder would let writes through to its target
        self.made.discard(_whole(dst))  # and so would a hard link here
        return call(src, dst, *args, **kwargs)


def _whole(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _routed(original: Function, replacement: Function) -> Any:
    """A `partial` is no method when a class holds it, just as a built-in function is none."""

    def route(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is not None:  # only rmtree does this, once it has been let through
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    routed = wraps(original)(partial(route))
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(routed)
    return routed
