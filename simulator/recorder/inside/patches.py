"""Replaces functions of other packages, whenever the script imports them."""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
_PENDING: dict[str, list[Callable[[ModuleType], None]]] = {}


def patch(module: str, name: str, replacement: Function) -> None:
    """Route calls of `function` or `Class.method` to `replacement(original, ...)`.

    A name that this release of the package lacks is passed over.
    """

    def apply(loaded: ModuleType) -> None:
        parent, _, attribute = name.rpartition(".")
        owner = getattr(loaded, parent, None) if parent else loaded
        if (original := getattr(owner, attribute, None)) is None:
            return

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, attribute, patched)
        package = ".".join(module.split(".")[:2])
        for other, holder in list(sys.modules.items()):  # they may have imported it by name
            if other.startswith(package) and vars(holder).get(attribute) is original:
                setattr(holder, attribute, patched)

    if module in sys.modules:
        return apply(sys.modules[module])
    if not _PENDING:
        sys.meta_path.insert(0, _Watcher())
    _PENDING.setdefault(module, []).append(apply)


def skipped(*_: Any, **__: Any) -> None:
    """Take the place of a function that must not run."""


class _Watcher:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _PENDING:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        for apply in _PENDING[module.__spec__.name]:
            apply(module)
