"""What C functions do to Python state. One that is not listed here ends the capture."""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import operator
import re
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch

from ._locations import MISSING, ContextValue, is_container
from ._read_set import LRU_CACHE_TYPE, ReadSet
from ._scalars import SymbolicFloat
from ._structure import CONSTANT_TYPES, cache_by_type, find_layout_type, is_python_class, iter_items


def _compile_names(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


# These look at no more than the identity or the type of their arguments.
_IGNORES_ARGUMENTS = _compile_names(
    r"builtins\.(isinstance|issubclass|callable|type|super|slice|property|staticmethod|classmethod)",
    r"builtins\.(object\.__(new|init|init_subclass|subclasshook|dir)__|object|type\..*|function\.__get__)",
    r"builtins\.(\w*(Error|Exception|Warning|Exit)|StopIteration|BaseException\..*)",
    r"builtins\.(method|property\..*|\w*_descriptor\.__get__|__build_class__)",
    r"_abc\.\w+|_typing\.\w+|typing\..*|types\.(SimpleNamespace|GenericAlias).*|functools\.partial",
    r"_?weakref\.(ReferenceType|_remove_dead_weakref).*|_contextvars\.(ContextVar|copy_context)|_thread\._local",
    r"_thread\.(allocate_lock|RLock|lock)(\.(__enter__|__exit__))?",
    r"sys\.(exc_info|exception|intern|_getframe|_getframemodulename|audit)|_warnings\.\w+",
    r"_?operator\.(attrgetter|itemgetter|methodcaller)",
)
# These read only the outer level of a container.
_READS_SHALLOWLY = _compile_names(
    r"builtins\.(iter|next|list|tuple|dict|set|frozenset|frozendict|zip|enumerate|reversed)",
    r"builtins\.(generator\.\w+|mappingproxy(\.\w+)?)|collections\.(OrderedDict|defaultdict|deque)",
    r"builtins\.(list|tuple|dict|set|frozenset)\.(__new__|__init__|fromkeys)",
    r"itertools\.(chain|islice|repeat|count|cycle|product|pairwise|zip_longest|batched)",
)
_IS_PURE = _compile_names(
    r"builtins\.(abs|ascii|bin|chr|divmod|format|hex|map|max|min|oct|ord|pow|repr|round|sorted|sum)",
    r"builtins\.(any|all|filter)",
    r"builtins\.(bool|bytes|complex|float|int|range|str|tuple|frozenset|frozendict|slice)(\..*)?",
    r"builtins\.(object\.__(eq|ne|repr|str|format)__|\w*iterator\..*|dict_(keys|values|items)\..*)",
    r"(c?math|itertools|_bisect(?=\.bisect)|_struct|_sre|re|_string|unicodedata|_codecs)\..*",
    r"_functools\.(reduce|cmp_to_key)|_?operator\.(?!(set|del)item|i(?!s_|ndex|nv))\w+",
    r"(decimal|_?json)\..*|numpy\.(?!random|.*(file|load|save|memmap)).*",
    # PyTorch's operators. The tracer sees what they do.
    r"torch(\._C)?\.(_VariableFunctionsClass|TensorBase|_TensorBase|_FunctionBase)(\..*)?",
    r"torch\.(_ops|ops)\..*|torch\._C\.(_nn|_linalg|_fft|_special|_nested|_sparse|_functorch)\..*",
    r"torch\.(Size|device|dtype|finfo|iinfo|return_types)(\..*)?",
    r"torch(\._C)?\.(StorageBase\.(data_ptr|nbytes|size)|ScriptObject.*|_profiler\..*)",
    r"torch\.(_C\._|distributed\.)distributed_c10d\."
    r"(_?(all|broadcast|reduce|get|resolve)\w*|wait|rank|size|name|\w+Options|ReduceOp|__\w+__)",
    r"torch\._C\.(_group_tensors_by_device_and_dtype|_infer_size|_nvtx\.\w+)",
    # State that context managers change and restore.
    r"torch(\._C)?\.(autocast_..crement_nesting|clear_autocast_cache|_(enter|exit)_dual_level)",
    r"torch\._C\.(_(push_on|pop)_torch_function_stack|_cuda_(setStream|\w*xchangeDevice|init))",
    r"torch\._C\.(_set_multithreading_enabled|_(stash|remove)_obj_(in|from)_tls|_log_api_usage_once)",
    r"torch\._C\.(__\w+__|_?Disable\w+|_InferenceMode|_\w+Guard|_AutoDispatch\w+|DispatchKey\w*)(\..*)?",
    r"torch(\._C)?\.(_Cuda)?(Stream|Event)(Base)?(\.(__\w+__|record\w*|wait\w*))?",
    r"torch\._C\.(_autograd\.\w*(saved_tensor|node_creation_hook|unpack)\w*|_jit_\w*get_\w+)",
    r"torch\._C\.(_autocast_supported_devices|_current_autograd_node|_will_engine_execute_node)",
    r"torch\._C\.(_set_view_replay_enabled|_dynamo\.eval_frame\._set_lru_cache)",
    # These differ inside a capture, and do not change a result.
    r"torch\._C\.\w*(Stream\w*|dispatch_stack\w*|function_stack\w*|function_mode_enabled|graph_task_id)",
)
_IS_SETTER = _compile_names(
    r"torch(\._C)?\.(_cuda)?_?set_(grad_enabled|autocast|sdp|cudnn|cublas|fp32|fwd_grad|math_sdp)\w*"
)
# Their results are guarded.
_IS_QUERY = _compile_names(
    r"_thread\.get_ident|posix\.(getpid|fspath)|sys\.get(recursionlimit|filesystemencoding)",
    r"torch(\._C)?(\.\w+)?\._?(cuda_|accelerator_|dispatch_|autograd_)?"
    r"(is|get|has|len|are|check|should|can|supported|keys|tls_(is|local))(?![a-z])\w*",
)
_CALLABLE_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_NATIVE_CALLABLES = types.BuiltinFunctionType, types.MethodWrapperType, *_CALLABLE_DESCRIPTORS
# Old objects of these C types have no state that an operation on them could read unseen.
_STATELESS_TYPES = (
    *CONSTANT_TYPES,
    *(type, slice, re.Pattern, property, staticmethod, classmethod, functools.partial),
    *(types.FunctionType, types.MethodType, types.ModuleType, types.CodeType, types.UnionType),
    *(types.GenericAlias, weakref.ref, threading.local, contextvars.ContextVar),
    *(LRU_CACHE_TYPE, type(threading.Lock()), type(threading.RLock())),
    *(*_NATIVE_CALLABLES, types.GetSetDescriptorType, types.MemberDescriptorType, np.ufunc),
)
_CONTAINER_READS = _compile_names(
    r"keys|values|items|copy|__(iter|reversed|copy|add|mul|r?or|r?and|r?sub|r?xor|reduce\w*)__",
    r"union|intersection|(symmetric_)?difference|is(subset|superset|disjoint)",
)
_CONTAINER_COMPARISONS = _compile_names(r"index|count|__(eq|ne|lt|le|gt|ge|repr)__")


@cache_by_type
def _get_native_type(cls: type) -> Any:
    """Return `cls` if it is a C type, and else the C type that gives its instances their layout."""
    return find_layout_type(cls) if is_python_class(cls) else cls


def _is_builtin_iterator(cls: type) -> bool:
    """Return whether instances give access to a container's items, as a dictionary's views do."""
    is_builtin = cls.__module__ in ("builtins", "itertools") and cls is not types.GeneratorType
    return is_builtin and hasattr(cls, "__iter__")


def _format_type(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


class CallAnalyzer:
    """Reports to `state` what operations in C do with their operands."""

    def __init__(self, state: ReadSet, read_on_host: Callable[[Any], None]) -> None:
        self._state, self._read_on_host = state, read_on_host
        self._first_sequence_number = torch.autograd._get_sequence_nr()
        # The code of Python functions that C code has been given, and whose results it reads.
        self.callback_codes: set[int] = set()

    # Operands

    def read_value(
        self, value: Any, *, is_deep: bool = True, is_torch_operand: bool = False
    ) -> None:
        """Note that C code reads `value`, and with `is_deep` what is nested in it."""
        state, pending, visited = self._state, [value], set()
        while pending:
            cls = type(value := pending.pop())
            if cls is SymbolicFloat:
                if not (is_torch_operand and torch._C._is_torch_function_mode_enabled()):
                    value.specialize()
            elif issubclass(cls, CONSTANT_TYPES) or id(value) in visited:
                pass
            elif cls is types.MappingProxyType:
                pending += (mapping := gc.get_referents(value))
                if "__module__" in value:
                    state.mark_old(mapping[0], "a class's namespace")
            elif is_container(value) or issubclass(cls, tuple | frozenset):
                visited.add(id(value))
                if is_container(value) and state.is_old(value):
                    state.access_contents(value)
                if is_deep:
                    pending += iter_items(value, _get_native_type(cls))
            elif is_deep and _is_builtin_iterator(cls) and not state.is_old(value):
                pending += gc.get_referents(value)
            else:
                self._read_object(value, is_torch_operand)

    def _read_object(self, value: Any, is_torch_operand: bool) -> None:
        state, cls = self._state, type(value)
        if issubclass(cls, torch.Tensor):
            if not is_torch_operand:
                state.note_comparison(value)
        elif cls is types.FunctionType:
            self.callback_codes.add(id(value.__code__))
        elif cls is types.MethodType or cls is functools.partial:
            self._read_object(value.__func__ if cls is types.MethodType else value.func, False)
        elif issubclass(cls, _NATIVE_CALLABLES) and not is_torch_operand:
            self._check_callback(value)
        elif state.is_old(value):
            state.add_class(cls)
            base = _get_native_type(cls)
            if issubclass(cls, np.ndarray):
                state.read_array(value)
            elif issubclass(cls, torch.Event):
                state.reject(f"uses the event `{state.get_name(value)}`, which a replay would not")
            elif base is types.SimpleNamespace:
                state.mark_old(vars(value), f"{state.get_name(value)}.__dict__")
                self.read_value(vars(value))
            elif not (
                base is object
                or issubclass(cls, _STATELESS_TYPES)
                or base.__module__.startswith(("torch", "pybind11", "typing", "numpy"))
            ):
                state.reject(f"uses `{state.get_name(value)}`, a {base.__name__} with hidden state")
        elif cls in (operator.attrgetter, operator.methodcaller):
            state.reject(f"passes {value!r} to a built-in function")

    def _check_callback(self, function: Any) -> None:
        """Check a C function that other C code will call, with arguments that are not seen."""
        name, receiver = _identify(function)
        if receiver and is_container(receiver[0]):
            if function.__name__ in ("get", "__getitem__", "__contains__"):
                return self.read_value(receiver[0])
        elif any(p.fullmatch(name) for p in (_IGNORES_ARGUMENTS, _READS_SHALLOWLY, _IS_PURE)):
            return self.read_value(receiver)
        elif name in ("builtins.len", "builtins.id", "builtins.hash"):
            return None
        return self._state.reject(f"passes `{name}` to a built-in function")

    def read_truth(self, value: Any) -> None:
        if is_container(value) and self._state.is_old(value):
            self._state.read_length(value)
        elif not issubclass(type(value), torch.Tensor | SymbolicFloat) and not is_container(value):
            self.read_value(value, is_deep=False)

    def access_item(self, container: Any, key: Any, *, is_write: bool = False) -> None:
        state, cls = self._state, type(container)
        if cls is types.MappingProxyType:
            self.read_value(container, is_deep=False)
        elif not is_container(container):
            self.read_value(container, is_deep=False, is_torch_operand=True)
            self.read_value(key, is_torch_operand=issubclass(cls, torch.Tensor))
        elif state.is_old(container):
            state.access_item(container, key, is_write=is_write)
            if issubclass(cls, collections.defaultdict) and key not in container:
                state.access_item(container, key, is_write=True)
        else:
            state.note_comparison(key)

    def read_attribute(self, owner: Any, name: Any) -> None:
        if type(owner) is SymbolicFloat:
            owner.specialize()
        elif type(name) is str:
            if type(owner) is super:
                self.read_super_attribute(cast(Any, owner).__self_class__, name)
            member = self._state.access_attribute(owner, name)
            if type(member) is not property or type(member.fget) is types.FunctionType:
                return
            if not type(type(owner)).__module__.startswith("pybind11"):
                self.call(member.fget, (owner,), {})
            elif self._state.is_old(owner) and type(owner).__module__ != "torch._C":
                label = f"{self._state.get_name(owner)}.{name}"
                self._state.add_query(functools.partial(getattr, owner, name), (), label)

    def read_super_attribute(self, cls: type, name: str) -> None:
        for base in cls.__mro__:
            self._state.look_up(base, name)

    # Calls

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Note a call that is about to happen. Python code reports its own accesses."""
        state = self._state
        while (cls := type(function)) is not types.FunctionType:
            if cls is types.MethodType:
                function, args = function.__func__, (function.__self__, *args)
            elif cls is functools.partial:
                state.access_attribute(function, "keywords")
                self.read_value(function.keywords, is_deep=False)
                kwargs = {**function.keywords, **kwargs}
                function, args = function.func, (*function.args, *args)
            elif issubclass(cls, _NATIVE_CALLABLES):
                name, receiver = _identify(function)
                return self._call_native(name, function, (*receiver, *args), kwargs)
            elif type(state.look_up(cls, "__call__")) is types.FunctionType:
                return None
            elif issubclass(cls, type):
                return self._construct(function, args, kwargs)
            elif cls is operator.attrgetter or cls is operator.itemgetter:
                return self._call_getter(function, args[0])
            elif cls is LRU_CACHE_TYPE:
                return state.read_cache_entries(function)
            elif issubclass(cls, weakref.ref):
                return None
            elif hasattr(function, "__func__"):  # A static method, or a method of pybind11's.
                function = function.__func__
            else:
                name = f"{cls.__module__}.{getattr(function, '__name__', cls.__name__)}"
                return self._call_native(name, function, args, kwargs)
        return None

    def _construct(self, cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        methods = [self._state.look_up(cls, name) for name in ("__new__", "__init__")]
        is_python = any(type(getattr(m, "__func__", m)) is types.FunctionType for m in methods)
        if not is_python:
            base = cls if type(cls).__module__.startswith("pybind11") else _get_native_type(cls)
            self._call_native(_format_type(base), cls, args, kwargs)

    def _call_getter(self, getter: Any, owner: Any) -> None:
        for key in getter.__reduce__()[1]:
            if type(getter) is operator.itemgetter:
                self.access_item(owner, key)
            elif "." in key:
                self._state.reject(f"calls {getter!r}")
            else:
                self.read_attribute(owner, key)

    def _call_native(
        self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        state, operands = self._state, [*args, *kwargs.values()]
        if handler := _HANDLERS.get(name):
            handler(self, *args, **kwargs)
        elif (kind := _classify(name)) == "container" and args and is_container(args[0]):
            self.call_container_method(function.__name__, args[0], args[1:], kwargs)
        elif kind == "setter":
            state.undo_log.save_setting(function, args)
        elif kind == "shallow":
            for operand in operands:
                self.read_value(
                    operand, is_deep=name == "builtins.dict" and type(operand) is not dict
                )
        elif kind == "query" and not any(isinstance(each, torch.Tensor) for each in operands):
            if not kwargs and all(isinstance(each, CONSTANT_TYPES) for each in args):
                state.add_query(function, tuple(args), f"{name}()")
        elif kind in ("pure", "query", "container"):
            self.read_value(operands, is_torch_operand=name.startswith("torch"))
        elif kind != "ignored":
            state.reject(f"calls `{name.removeprefix('builtins.')}`, which a replay would skip")

    def call_container_method(
        self, method: str, container: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        state, is_mapping = self._state, issubclass(type(container), dict)
        is_keyed = is_mapping and bool(args)
        if _CONTAINER_COMPARISONS.fullmatch(method) or method in ("sort", "remove"):
            self.read_value([container, *args, *kwargs.values()])
        elif not (is_mapping or method in (*_STORING_METHODS, "__getitem__")):
            for operand in args:
                self.read_value(operand, is_deep=False)
        elif method in ("update", "__init__", "__or__", "__ior__", "__ror__") and args:
            self.read_value(args[0], is_deep=not issubclass(type(args[0]), dict))
        if method in ("__getitem__", "__contains__") or (is_keyed and method == "get"):
            if method == "__getitem__":
                self.access_item(container, args[0])
            elif is_mapping and state.is_old(container):
                state.access_item(container, args[0])
            else:
                self.read_value([container, args[0]], is_deep=not is_mapping)
        elif not state.is_old(container):
            if is_keyed:
                state.note_comparison(args[0])
        elif method == "__len__":
            state.read_length(container)
        elif method in ("append", "add"):
            state.append_items(container, [args[0]])
        elif method == "extend" and type(args[0]) in (list, tuple):
            state.append_items(container, list(args[0]))
        elif is_keyed and method in ("__setitem__", "__delitem__", "pop", "setdefault"):
            if method != "__setitem__":
                state.access_item(container, args[0])
            state.access_item(container, args[0], is_write=True)
        elif is_mapping and method == "update" and all(type(each) is dict for each in args):
            for key in (*(args[0] if args else ()), *kwargs):
                state.access_item(container, key, is_write=True)
        else:
            is_read = _CONTAINER_READS.fullmatch(method) or _CONTAINER_COMPARISONS.fullmatch(method)
            state.access_contents(container, is_write=not is_read)

    # The functions in `_HANDLERS`

    def _get_attribute(self, owner: Any, name: Any = None, *_: Any) -> None:
        self.read_attribute(owner, name)

    def _set_attribute(self, owner: Any, name: str, *value: Any) -> None:
        if not value:
            self._state.access_attribute(owner, name)
        self._state.access_attribute(owner, name, is_write=True)

    def _get_attributes(self, owner: Any = None, *_: Any) -> None:
        if self._state.is_old(owner) and type(owner).__dictoffset__:
            self._state.access_attribute(owner, "__dict__")

    def _copy_attributes(self, owner: Any = None, *_: Any) -> None:
        self._get_attributes(owner)
        if self._state.is_old(owner):
            if any(getattr(base, "__slots__", ()) for base in type(owner).__mro__):
                self._state.reject(f"copies `{self._state.get_name(owner)}`, which has slots")
            self.read_value(getattr(owner, "__dict__", None), is_deep=False)
            self.read_value(owner, is_deep=False)

    def _compare_identity(self, value: Any) -> None:
        if id(value) in self._state.input_flags:
            self._state.reject("uses the identity of a tensor argument")
        self.read_value(value) if type(value) is tuple else self._state.note_comparison(value)

    def _acquire_lock(self, lock: Any, *options: Any, **named_options: Any) -> None:
        if options or named_options:
            self._state.reject("depends on whether a lock is free")
        self._state.undo_log.held_locks.append(lock)

    def _release_lock(self, lock: Any) -> None:
        if lock in (held_locks := self._state.undo_log.held_locks):
            held_locks.remove(lock)
        else:
            self._state.reject("releases a lock that it did not acquire")

    def _read_length(self, value: Any = None) -> None:
        self.read_truth(value)

    def _read_context(self, variable: Any, *_: Any) -> None:
        self._state.read(ContextValue, variable, None, f"the context variable {variable.name}")

    def _write_context(self, variable: Any, value: Any) -> None:
        self._read_context(variable)
        self._state.write(ContextValue, variable, None, f"the context variable {variable.name}")

    def _set_requires_grad(self, tensor: Any, *_: Any, **__: Any) -> None:
        self._state.access_attribute(tensor, "requires_grad", is_write=True)

    def _read_tensor_on_host(self, tensor: Any, *_: Any, **__: Any) -> None:
        self._read_on_host(tensor)

    def _run_backward(self, engine: Any, roots: Any, *args: Any, **kwargs: Any) -> None:
        """Note what the autograd engine reads and writes on the leaves, which it does in C++."""
        state = self._state
        state.has_run_backward = True
        self.read_value([roots, args], is_torch_operand=True)
        pending = [getattr(root, "node", None) or _get_gradient_node(root) for root in roots]
        visited = set()
        while pending:
            if (node := pending.pop()) is None or node in visited:
                continue
            visited.add(node)
            if node._sequence_nr() < self._first_sequence_number:
                state.reject("runs a backward pass through a graph from before the call")
            if not (args[1] or hasattr(node, "variable")):  # The second is `retain_graph`.
                state.freed_nodes.add(node)
            pending += [edge[0] for edge in node.next_functions]
            if state.is_old(leaf := getattr(node, "variable", None)):
                for hooks in "_backward_hooks", "_post_accumulate_grad_hooks":
                    state.access_attribute(leaf, hooks)
                    self.read_value(getattr(leaf, hooks), is_deep=False)
                if kwargs.get("accumulate_grad"):
                    state.access_attribute(leaf, "grad")
                    state.access_attribute(leaf, "grad", is_write=True)


def _get_gradient_node(tensor: Any) -> Any:
    return torch.autograd.graph.get_gradient_edge(tensor).node if tensor.requires_grad else None


def _identify(function: Any) -> tuple[str, tuple[Any, ...]]:
    """Return the qualified name of a C function, and the object that it is bound to, if any."""
    if isinstance(function, _CALLABLE_DESCRIPTORS):
        return f"{_format_type(function.__objclass__)}.{function.__name__}", ()
    receiver, name = function.__self__, function.__name__
    is_class = issubclass(type(receiver), type)
    for base in (*(receiver.__mro__ if is_class else ()), *type(receiver).__mro__):
        member = vars(base).get(name, MISSING)
        if isinstance(member, (*_NATIVE_CALLABLES, staticmethod)) and receiver is not None:
            is_bound = type(member) in (types.MethodDescriptorType, types.WrapperDescriptorType)
            if not (is_class and is_bound and base in receiver.__mro__):
                owner = getattr(member, "__objclass__", base)
                return f"{_format_type(owner)}.{name}", (receiver,) * is_bound
    if function.__qualname__.startswith(("_VariableFunctionsClass.", "TensorBase.")):
        return f"torch.{function.__qualname__}", ()
    name = function.__qualname__ if receiver is None else name
    return f"{function.__module__ or 'builtins'}.{name}", ()


@functools.lru_cache(4096)
def _classify(name: str) -> str | None:
    kinds = {
        "ignored": _IGNORES_ARGUMENTS,
        "shallow": _READS_SHALLOWLY,
        "container": _CONTAINER_METHOD,
        "setter": _IS_SETTER,
        "pure": _IS_PURE,
        "query": _IS_QUERY,
    }
    return next((kind for kind, pattern in kinds.items() if pattern.fullmatch(name)), None)


_CONTAINER_METHOD = _compile_names(
    r"(builtins\.(dict|list|set)|collections\.(OrderedDict|defaultdict|deque))\.\w+"
)
_STORING_METHODS = "append", "appendleft", "insert", "add", "__setitem__"
_HANDLER_NAMES: dict[Callable[..., None], str] = {
    CallAnalyzer._get_attribute: "getattr hasattr *.__getattribute__",
    CallAnalyzer._set_attribute: "setattr delattr *.__setattr__ *.__delattr__",
    CallAnalyzer._get_attributes: "vars",
    CallAnalyzer._copy_attributes: "dir object.__reduce_ex__ object.__getstate__",
    CallAnalyzer._compare_identity: "id hash object.__hash__",
    CallAnalyzer._acquire_lock: "_thread.lock.acquire _thread.RLock.acquire",
    CallAnalyzer._release_lock: "_thread.lock.release _thread.RLock.release",
    CallAnalyzer._read_length: "len bool",
    CallAnalyzer._read_context: "_contextvars.ContextVar.get",
    CallAnalyzer._write_context: "_contextvars.ContextVar.set _contextvars.ContextVar.reset",
    CallAnalyzer._set_requires_grad: "torch._C.TensorBase.requires_grad_",
    CallAnalyzer._read_tensor_on_host: "torch._C.TensorBase.tolist torch._C.TensorBase.numpy",
    CallAnalyzer._run_backward: "torch._C._EngineBase.run_backward",
}
_ATTRIBUTE_BASES = "object", "type", "module", "dict", "list", "tuple", "str", "int", "float"
_HANDLERS = {
    (full_name if full_name.startswith(("_", "torch")) else f"builtins.{full_name}"): handler
    for handler, names in _HANDLER_NAMES.items()
    for name in names.split()
    for full_name in {name.replace("*", base) for base in _ATTRIBUTE_BASES}
}
