"""Calls of Python functions from a stream or a graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Self

from ..interop.frameworks import TORCH
from ..ownership import (
    HOST_FUNCTION_ADDRESS,
    CallOrigin,
    CallRequest,
    Lane,
    Native,
    Peers,
    check_not_exiting,
    synchronize_at_exit,
    wait_for_callbacks,
)
from ..runtime import call, rt
from ..values import record
from .operation import Operation
from .params import CallParams

_DEFERRED_BODY_CHECKS = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


class Callback(Native):
    """A Python function that CUDA may call. Its handle is the function."""

    __slots__ = ("request", "trigger")

    calls_python = holds_others = holds_python = True

    def __init__(self, function: Callable[[], object], device: int) -> None:
        super().__init__(function, device)
        self.guarded = True
        self.request = CallRequest(function)
        self.trigger = self.request.create_trigger()

    def before_use(self, lane: Lane, peers: Peers) -> None:
        check_not_exiting()
        TORCH.prepare_for_callbacks(self.device, wait_for_callbacks)

    def expose(self) -> None:
        synchronize_at_exit.add(self.device)
        TORCH.prepare_for_callbacks(self.device, wait_for_callbacks)


def _check_callback(fn: Any) -> None:
    """Reject a function whose body `fn()` would not run."""
    message = "fn must be a plain function of no arguments"
    if not callable(fn):
        raise TypeError(f"{message}, not {fn!r}")
    if any(check(fn) or check(type(fn).__call__) for check in _DEFERRED_BODY_CHECKS):
        raise TypeError(f"{message}, not the generator or coroutine function {fn!r}")
    if inspect.isfunction(fn) and not (fn.__code__.co_argcount or fn.__code__.co_kwonlyargcount):
        return  # `inspect.signature` takes 10 µs.
    try:
        inspect.signature(fn, follow_wrapped=False).bind()
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError as error:
        raise TypeError(f"{message}, but {fn!r} is {error}") from None


@record
class Call(Operation):
    kind = "call"
    form = "host"

    callback: Callback

    @classmethod
    def create(cls, device: int, fn: Any) -> Call:
        _check_callback(fn)
        callback = Callback(fn, device)
        return cls(device, (callback,), callback)

    @classmethod
    def revised(cls, old: Self | None, device: int, /, fn: object) -> Call:
        return cls.create(device, fn)

    @property
    def params(self) -> CallParams:
        return CallParams(has_callback=True, has_user_data=True)

    def enqueue(self, lane: Lane) -> None:
        # Never captured: in bindings 13.3.1, a captured one crashes on its second replay.
        self.callback.request.origins.append(CallOrigin(lane.root_timeline))
        host_call = HOST_FUNCTION_ADDRESS, id(self.callback.trigger)
        call("queue", self, rt.cudaLaunchHostFunc, lane.handle, *host_call)

    def _arguments(self) -> tuple[Any, ...]:
        params = rt.cudaHostNodeParams()
        params.fn, params.userData = HOST_FUNCTION_ADDRESS, id(self.callback.trigger)
        return (params,)

    def __repr__(self) -> str:
        return f"a call of {self.callback.handle!r}"
