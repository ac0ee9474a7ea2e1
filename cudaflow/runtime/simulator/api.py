"""How the model's functions take the place of the bindings', and how they hand out handles."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

from ...errors import NotSupportedError
from ...locks import Lock
from ..bindings import nvrtc, rt
from ..process import barred

lock = Lock()
# Run by the first call, when CUDA would initialize. A child forked before that runs its own.
initializers: list[Callable[[], None]] = []
# The code of the fault that killed the context, if one has.
fault: list[int] = []

_WORK_WITHOUT_A_DRIVER = "cudaGetErrorName", "cudaGetErrorString", "cudaRuntimeGetVersion"
_modelled: dict[str, Callable[..., Any]] = {}


class _ThisThread(threading.local):
    device = 0
    capture_mode = 0
    runs_callbacks = False


this_thread = _ThisThread()


class Refusal(Exception):
    """Makes the running function return the `cudaError_t` in `args[0]`."""


def expect(condition: object, code: int = 1) -> None:
    if not condition:
        raise Refusal(code)


def unmodelled(what: str, *args: object) -> NoReturn:
    raise NotSupportedError(f"The simulator does not model {what}.")


def api[F: Callable[..., Any]](
    outputs: int = 0, *, name: str = "", survives_faults: bool = False
) -> Callable[[F], F]:
    """Register a function that returns `outputs` values after the error code."""

    def register(model: F) -> F:
        def function(*args: Any) -> tuple[Any, ...]:
            # Barred, so that a finalizer which the collector runs in here does not call back in.
            ident = threading.get_ident()
            try:
                expect(not this_thread.runs_callbacks, 800)
                try:
                    barred.add(ident)
                    with lock:
                        while initializers:
                            initializers[-1]()
                            initializers.pop()  # Last, so that an interrupted one runs again.
                        if fault and not survives_faults:
                            raise Refusal(fault[0])
                        result = model(*args)
                finally:
                    barred.discard(ident)
            except Refusal as refusal:
                return rt.cudaError_t(refusal.args[0]), *(None,) * outputs
            return rt.cudaError_t.cudaSuccess, *((result,) * outputs if outputs < 2 else result)

        function.__name__ = name or model.__name__
        _modelled[function.__name__] = function
        return model

    return register


def compiler_api[F: Callable[..., Any]](model: F) -> F:
    _modelled[model.__name__] = model
    return model


def install() -> None:
    """Replace every function of the bindings: by its model, or by an error that names it."""
    for module in rt, nvrtc:
        for name, value in list(vars(module).items()):
            is_function = name.startswith(("cuda", "nvrtc")) and not isinstance(value, type)
            if is_function and callable(value) and name not in _WORK_WITHOUT_A_DRIVER:
                setattr(module, name, _modelled.get(name) or functools.partial(unmodelled, name))


class Handled:
    """An object behind a handle. As in CUDA, a destroyed one's handle is the next one given out."""

    native_type: ClassVar[Any]
    live: ClassVar[dict[int, Any]]
    _spare: ClassVar[list[int]]
    _numbers = itertools.count(0x10000, 16)

    def __init_subclass__(cls, native: str) -> None:
        cls.native_type, cls.live, cls._spare = getattr(rt, native), {}, []

    def register(self) -> Self:
        self.number: int = self._spare.pop() if self._spare else next(self._numbers)
        self.live[self.number] = self
        return self

    def unregister(self) -> None:
        del self.live[self.number]
        self._spare.append(self.number)

    @property
    def handle(self) -> Any:
        return self.native_type(self.number)

    @classmethod
    def of(cls, handle: Any) -> Self:
        expect(int(handle) in cls.live, 400)
        found: Self = cls.live[int(handle)]
        return found
