"""The public wrapper."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, SupportsIndex, cast

import torch

from ..graph.graph import Graph
from ..values import LARGEST_SIZE, integer, integers
from ._cache import GraphCache, GraphedStats
from ._capture import CapturePlan, thread_state
from ._cuda.backend import get_backend
from ._cuda.inductor import compile_function
from ._cuda.streams import MAX_STREAMS
from ._fallback import call_monitored


class Graphed[**P, R]:
    """A function or module that replays as a CUDA graph, with independent operators side by side.

    A call returns what the eager call would, and has the same effects. It replays while the Python
    state that the captured call read is unchanged. A call that cannot be replayed runs eagerly with
    an `EagerFallbackWarning`, or with `strict` raises `CaptureError`. Without `check_python_state`,
    Python values are constants of the graph, and Python side effects are not repeated.

    `buckets` are batch sizes to pad up to, for a function whose rows are independent. `compile`
    applies `torch.compile` first. With `borrow`, results are not copied, and last until the next
    call. Without `parallel`, the graph is a chain. At most `max_graphs` graphs are kept.

    For a module, the result is an instance of the module's class that shares all its attributes.
    Without `fn`, the result is a decorator.
    """

    __slots__ = ()
    _graph_cache: GraphCache
    _graph_options: dict[str, Any]
    _device_type: ClassVar[str] = "cuda"
    _get_backend: ClassVar[Any] = staticmethod(get_backend)

    def __new__(
        cls,
        fn: Callable[P, R] | None = None,
        *,
        buckets: Iterable[SupportsIndex] = (),
        compile: bool = False,
        parallel: bool = True,
        borrow: bool = False,
        max_graphs: SupportsIndex = 64,
        strict: bool = False,
        check_python_state: bool = True,
    ) -> Any:
        options: dict[str, Any] = {
            "buckets": sorted(integers(buckets, "buckets", 1, LARGEST_SIZE)),
            "max_graphs": integer(max_graphs, "max_graphs", 1, LARGEST_SIZE),
            **{"compile": compile, "parallel": parallel, "borrow": borrow, "strict": strict},
            "check_python_state": check_python_state,
        }
        if fn is None:
            return functools.partial(cls, **options)
        if not callable(fn):
            raise TypeError(f"graphed takes a function or a module, not {type(fn).__name__}")
        if isinstance(fn, Graphed):
            fn = fn._graph_cache.plan.function
        is_module = isinstance(fn, torch.nn.Module)
        bases: tuple[Any, Any] = cls, type(fn) if is_module else None
        self = object.__new__(_create_wrapper_type(*bases))
        if is_module:
            object.__setattr__(self, "__dict__", vars(fn))
        else:
            functools.update_wrapper(self, fn, updated=())
        plan = CapturePlan(
            function=fn,
            target=compile_function(fn) if compile else fn,
            check_python_state=bool(check_python_state),
            borrow=bool(borrow),
            stream_count=MAX_STREAMS if parallel else 1,
            uses_compiled_code=bool(compile),
        )
        limits = options["buckets"], options["max_graphs"], bool(strict)
        cache = GraphCache(plan, cls._get_backend, cls._device_type, *limits)
        object.__setattr__(self, "_graph_cache", cache)
        object.__setattr__(self, "_graph_options", options)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, in place of a wrapped module's `__init__`."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not (thread_state.is_inlining or torch.compiler.is_dynamo_compiling()):
            return cast(R, self._graph_cache.call(args, kwargs))
        function = self._graph_cache.plan.function  # It becomes part of the caller's graph.
        if (state := thread_state.read_set) is not None and state.is_old(self):
            state.mark_old(function, state.get_name(self))
        return cast(R, call_monitored(function, *args, **kwargs))

    @property
    def graph(self) -> Graph:
        """The graph that the latest call replayed."""
        return cast(Graph, self._graph_cache.get_graph())

    def get_stats(self) -> GraphedStats:
        """Return the counts of replays, captures and eager calls, and the graphs' memory."""
        return self._graph_cache.get_stats()

    def clear_cache(self) -> None:
        """Drop all graphs, and return their memory to the device."""
        self._graph_cache.clear()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy has the same options, and no graphs."""
        public_type = type(self).__bases__[0]
        return functools.partial(public_type, **self._graph_options), (
            self._graph_cache.plan.function,
        )


class _FunctionMethods:
    """What a function's wrapper has, and a module's does not."""

    __slots__ = ()
    _graph_cache: GraphCache

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self._graph_cache.plan.function
        if instance is None or not inspect.isfunction(function):
            return self
        function = inspect.unwrap(
            function, stop=lambda each: not inspect.isfunction(vars(each).get("__wrapped__"))
        )
        # A function from elsewhere that is only stored in a class is not a method.
        scope, _, name = function.__qualname__.rpartition(".")
        is_in_class = bool(scope) and not scope.endswith("<locals>") and name != "<lambda>"
        is_method = is_in_class or function.__code__.co_varnames[:1] == ("self",)
        return types.MethodType(cast(Any, self), instance) if is_method else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._graph_cache.plan.function, name)

    def __repr__(self) -> str:
        cache = self._graph_cache
        return f"<{cache.get_name()}, {cache.get_stats().graph_count} graphs>"


class _GraphUnlessShadowed:
    """A module wrapper's `graph`, over which the module's own attribute takes precedence."""

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        try:
            return torch.nn.Module.__getattr__(module, "graph")
        except AttributeError:
            return module._graph_cache.get_graph()


def _create_wrapper_type(cls: type, module_type: Any) -> Any:
    """The wrapper's own state is in slots, because a module's wrapper shares its `__dict__`."""
    slots = "_graph_cache", "_graph_options"
    if module_type is None:
        namespace: dict[str, Any] = {"__slots__": (*slots, "__dict__", "__weakref__")}
        return type(
            cls.__name__, (cls, _FunctionMethods), namespace | {"__module__": cls.__module__}
        )

    def create_plain_module(cls: type, *args: Any, **kwargs: Any) -> Any:
        return module_type(*args, **kwargs)  # For code such as `type(self)(layers)`.

    namespace = {"__new__": create_plain_module, "__deepcopy__": None, "__slots__": slots}
    namespace |= {"__module__": module_type.__module__, "graph": _GraphUnlessShadowed()}
    for name in "graph", "get_stats", "clear_cache":
        if hasattr(module_type, name):
            namespace[name] = inspect.getattr_static(module_type, name)
    return type(module_type)(module_type.__name__, (cls, module_type), namespace)
