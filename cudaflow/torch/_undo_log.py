"""Undoing a capture's changes to PyTorch's settings and to locks, if it has left any."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _find_getter(setter_name: str) -> Any:
    if setter_name.startswith("_cuda_set_"):
        return getattr(torch._C, setter_name.replace("_set_", "_get_"))
    name = setter_name.lstrip("_").removeprefix("set_")
    name = re.sub(r"sdp_use_(\w+)", r"\1_sdp_enabled", name)
    getters = (
        getattr(torch._C, prefix + name, None) for prefix in ("_get_", "get_", "is_", "_is_")
    )
    if (getter := next(filter(None, getters), None)) is None:
        raise LookupError(f"{setter_name} has no getter")
    return getter


class UndoLog:
    def __init__(self) -> None:
        self._restorers: dict[Any, Callable[[], object]] = {}
        self.held_locks: list[Any] = []
        # These are thread-local, and autograd's engine changes them without a visible call.
        self.save_setting(torch._C._set_grad_enabled, [None])
        for setter in torch._C.set_autocast_enabled, torch._C.set_autocast_dtype:
            self.save_setting(setter, ["cuda", None])
            self.save_setting(setter, ["cpu", None])

    def save_setting(self, setter: Any, args: Sequence[Any]) -> None:
        """Note the value that `setter(*args)` is about to replace."""
        keys = tuple(itertools.takewhile(lambda arg: type(arg) is str, args[:-1]))
        if (setter, keys) not in self._restorers:
            value = _find_getter(setter.__name__.replace("_setter", "_getter"))(*keys)
            values = value if type(value) is tuple else (value,)
            self._restorers[setter, keys] = functools.partial(setter, *keys, *values)

    def restore_settings(self) -> None:
        for restore in reversed(self._restorers.values()):
            restore()

    def release_locks(self) -> None:
        while self.held_locks:
            with contextlib.suppress(RuntimeError):  # The acquisition was interrupted.
                self.held_locks.pop().release()
