"""Reporting each instruction that touches Python state, by `sys.monitoring`."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from . import _value_stack
from ._fallback import (
    NeedsWarmUp,
    NotReplayable,
    UsesCompiledCode,
    call_monitored,
    is_application_code,
)
from ._locations import Descriptor, DictItem, is_container
from ._native_calls import CallAnalyzer
from ._read_set import CELL_CONTENTS, ReadSet
from ._scalars import NUMBER_TYPES, SymbolicFloat
from ._structure import CONSTANT_TYPES
from ._value_stack import NULL, read_slots

# Code whose state does not decide a result. What it calls is ignored too.
_IGNORED_MODULES = (
    *("cudaflow.", "triton.", "torch._library.simple_registry."),
    *("importlib._bootstrap", "_frozen_importlib", "warnings.", "_py_warnings."),
)
_IGNORED_FUNCTIONS = (
    # These ask the driver or NVML what the machine has.
    *("torch.cuda.is_available", "torch.cuda.device_count", "torch.cuda.get_device_"),
    *("torch.cuda.is_bf16_supported", "torch.cuda._lazy_init"),
    # These create an operator's Python object when a dispatch mode first sees it.
    *("torch._ops.__getattr__", "torch._ops._get_dispatch"),
)
# Like the ignored modules, but the functions that it wraps are monitored.
_WRAPPER_MODULES = "torch._dynamo.", "torch._compile.", "torch.compiler."

# A method of `_Monitor`, the index and count of the slots that it takes, and its own argument.
type _Step = tuple[Callable[..., None], int, int, Any]


class _Monitor:
    def __init__(self, state: ReadSet, calls: CallAnalyzer) -> None:
        self.thread, self._state, self._calls = threading.get_ident(), state, calls
        self._frame: FrameType | None = None
        self._is_frame_monitored = False
        self._new_cell_ids: set[int] = set()

    def run_step(self, frame: FrameType, step: _Step) -> None:
        if frame is not self._frame:
            self._frame, self._is_frame_monitored = frame, _is_monitored(frame)
        if self._is_frame_monitored:
            method, start, count, argument = step
            try:
                method(self, frame, argument, *read_slots(frame, start, count))
            except (
                Exception
            ) as error:  # Such as an unhashable key, on which the function fails too.
                self._state.reject(f"does what cannot be analyzed ({error!r})")

    def load_attribute(self, frame: FrameType, name: str, owner: Any) -> None:
        self._calls.read_attribute(owner, name)

    def load_super_attribute(
        self, frame: FrameType, name: str, _: Any, cls: type, owner: Any
    ) -> None:
        is_instance = issubclass(type(owner), cls)
        self._calls.read_super_attribute(type(owner) if is_instance else owner, name)

    def store_attribute(self, frame: FrameType, name: str, owner: Any) -> None:
        # With a `__setattr__` in Python, that code does the write.
        if type(self._state.look_up(type(owner), "__setattr__")) is not types.FunctionType:
            self._state.access_attribute(owner, name, is_write=True)

    def delete_attribute(self, frame: FrameType, name: str, owner: Any) -> None:
        self._state.access_attribute(owner, name)
        self._state.access_attribute(owner, name, is_write=True)

    def load_global(self, frame: FrameType, name: str) -> None:
        self._state.read(DictItem, frame.f_globals, name, name)
        if name not in frame.f_globals:
            self._state.read(DictItem, frame.f_builtins, name, name)

    def store_global(self, frame: FrameType, name: str) -> None:
        self._state.write(DictItem, frame.f_globals, name, name)

    def load_cell(self, frame: FrameType, name: str, cell: Any) -> None:
        if id(cell) not in self._new_cell_ids:
            self._state.read(Descriptor, cell, CELL_CONTENTS, name)

    def store_cell(self, frame: FrameType, name: str, cell: Any) -> None:
        if id(cell) not in self._new_cell_ids:
            self._state.write(Descriptor, cell, CELL_CONTENTS, name)

    def make_function(self, frame: FrameType, indices: list[int]) -> None:
        """Note the frame's own cells as new, before a closure can take them."""
        self._new_cell_ids.update(id(read_slots(frame, index, 1)[0]) for index in indices)

    def load_item(self, frame: FrameType, _: Any, container: Any, key: Any) -> None:
        self._calls.access_item(container, key)

    def store_item(self, frame: FrameType, _: Any, value: Any, container: Any, key: Any) -> None:
        if not is_container(container):
            self._calls.read_value(value, is_torch_operand=isinstance(container, torch.Tensor))
        elif type(key) is slice:
            self._calls.read_value(value, is_deep=False)
        if type(self._state.look_up(type(container), "__setitem__")) is not types.FunctionType:
            self._calls.access_item(container, key, is_write=True)

    def delete_item(self, frame: FrameType, _: Any, container: Any, key: Any) -> None:
        self._calls.access_item(container, key)
        self._calls.access_item(container, key, is_write=True)

    def load_slice(self, frame: FrameType, _: Any, container: Any, *bounds: Any) -> None:
        self._calls.access_item(container, slice(*bounds))

    def store_slice(
        self, frame: FrameType, _: Any, value: Any, container: Any, *bounds: Any
    ) -> None:
        self.store_item(frame, None, value, container, slice(*bounds))

    def check_membership(self, frame: FrameType, _: Any, item: Any, container: Any) -> None:
        if issubclass(type(container), dict):
            self._calls.call(dict.__contains__, (container, item), {})
        else:
            self._calls.read_value([item, container])

    def apply_operator(self, frame: FrameType, symbol: str, left: Any, right: Any) -> None:
        operand_types = type(left), type(right)
        if SymbolicFloat in operand_types and all(t in NUMBER_TYPES for t in operand_types):
            return  # Its own methods trace the operation.
        is_torch = any(issubclass(cls, torch.Tensor) for cls in operand_types)
        if symbol in ("+=", "*=", "|=", "&=", "-=", "^=") and is_container(left):
            method = {"+=": "extend"}.get(symbol, "__ior__")
            self._calls.call_container_method(method, left, (right,), {})
            self._calls.read_value(right, is_deep=False)
        else:
            for operand in left, right:
                is_deep = symbol not in ("+", "*", "|")
                self._calls.read_value(operand, is_deep=is_deep, is_torch_operand=is_torch)

    def compare_identity(self, frame: FrameType, _: Any, left: Any, right: Any) -> None:
        if left is not None and right is not None:
            self._state.note_comparison(left)
            self._state.note_comparison(right)

    def check_truth(self, frame: FrameType, _: Any, value: Any) -> None:
        if type(value) is not bool and value is not None:
            self._calls.read_truth(value)

    def iterate(self, frame: FrameType, _: Any, *values: Any) -> None:
        for value in values:
            self._calls.read_value(value, is_deep=False, is_torch_operand=True)

    def read_deeply(self, frame: FrameType, _: Any, *values: Any) -> None:
        self._calls.read_value(values)

    def match_class(self, frame: FrameType, _: Any, subject: Any, cls: type, names: Any) -> None:
        for name in (*getattr(cls, "__match_args__", ()), *names):
            self._calls.read_attribute(subject, name)

    def yield_value(self, frame: FrameType, _: Any, value: Any) -> None:
        """C code may take the value from a generator or a callback, and look inside it."""
        if is_container(value) or type(value) is tuple:
            for item in value if type(value) is tuple else (value,):
                if is_container(item):
                    self._calls.read_value(item, is_deep=False)

    def return_value(self, frame: FrameType, _: Any, value: Any) -> None:
        is_constant = issubclass(type(value), CONSTANT_TYPES) or self._state.is_old(value)
        is_miss = id(frame.f_code) in self._state.cached_codes
        if is_miss and (not is_constant or is_application_code(frame.f_code.co_filename)):
            # The entry could not be removed again, and may have the capture's tensors.
            self._state.abort(NeedsWarmUp(f"adds to the cache of {frame.f_code.co_qualname}"))
        if id(frame.f_code) in self._calls.callback_codes:
            self.yield_value(frame, None, value)

    def call(self, frame: FrameType, names: tuple[str, ...], *slots: Any) -> None:
        function, *args = (slot for slot in slots if slot is not NULL)
        is_type_test = function is type and SymbolicFloat in map(type, args)
        if is_type_test and not frame.f_globals["__name__"].startswith("torch."):
            self._state.reject("tests the exact type of an optimizer's hyperparameter")
        if type(function) is not types.FunctionType:
            split = len(args) - len(names)
            self._calls.call(function, args[:split], dict(zip(names, args[split:], strict=True)))

    def call_with_names(self, frame: FrameType, _: Any, *slots: Any) -> None:
        self.call(frame, slots[-1], *slots[:-1])

    def call_with_unpacking(self, frame: FrameType, _: Any, *slots: Any) -> None:
        function, args, *kwargs = (slot for slot in slots if slot is not NULL)
        self.iterate(frame, None, args, *kwargs)
        args = tuple(args) if issubclass(type(args), tuple | list) else ()
        if frame.f_code is torch._ops.OpOverload.__call__.__code__:  # Its C function has no name.
            self._calls.read_value([args, *kwargs], is_torch_operand=True)
        else:
            self._calls.call(function, args, dict(*kwargs))

    def detect_compiled_code(self, frame: FrameType, _: Any, *slots: Any) -> None:
        function, *args = (slot for slot in slots if slot is not NULL)
        is_native = type(function) is types.BuiltinFunctionType
        if is_native and function.__name__ == "set_eval_frame" and args[0] is not None:
            self._state.abort(UsesCompiledCode("calls compiled code"))


# For each instruction: its method, and how many values that takes from the top of the stack.
_METHODS: dict[str, tuple[Callable[..., None], int]] = {
    name: (method, count)
    for method, count, names in (
        (_Monitor.load_attribute, 1, "LOAD_ATTR IMPORT_FROM"),
        (_Monitor.load_super_attribute, 3, "LOAD_SUPER_ATTR"),
        (_Monitor.store_attribute, 1, "STORE_ATTR"),
        (_Monitor.delete_attribute, 1, "DELETE_ATTR"),
        (_Monitor.load_global, 0, "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS"),
        (_Monitor.store_global, 0, "STORE_GLOBAL DELETE_GLOBAL"),
        (_Monitor.load_item, 2, "BINARY_SUBSCR"),
        (_Monitor.store_item, 3, "STORE_SUBSCR"),
        (_Monitor.delete_item, 2, "DELETE_SUBSCR"),
        (_Monitor.load_slice, 3, "BINARY_SLICE"),
        (_Monitor.store_slice, 4, "STORE_SLICE"),
        (_Monitor.check_membership, 2, "CONTAINS_OP"),
        (_Monitor.apply_operator, 2, "BINARY_OP COMPARE_OP"),
        (_Monitor.compare_identity, 2, "IS_OP"),
        (_Monitor.check_truth, 1, "TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE GET_LEN"),
        (_Monitor.iterate, 1, "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND"),
        (_Monitor.iterate, 1, "SET_UPDATE DICT_MERGE DICT_UPDATE UNARY_INVERT"),
        (_Monitor.iterate, 2, "MATCH_KEYS SEND"),
        (_Monitor.read_deeply, 1, "FORMAT_SIMPLE FORMAT_VALUE CONVERT_VALUE SET_ADD"),
        (_Monitor.read_deeply, 2, "FORMAT_WITH_SPEC"),
        (_Monitor.match_class, 3, "MATCH_CLASS"),
        (_Monitor.yield_value, 1, "YIELD_VALUE"),
        (_Monitor.return_value, 1, "RETURN_VALUE"),
    )
    for name in names.split()
}
_CALL_METHODS = {
    "CALL": _Monitor.call,
    "CALL_KW": _Monitor.call_with_names,
    "CALL_FUNCTION_EX": _Monitor.call_with_unpacking,
}


def _plan_steps(code: CodeType, is_wrapper: bool) -> Iterator[tuple[int, _Step]]:
    depths, base = _value_stack.compute_stack_depths(code), _value_stack.count_locals(code)
    first_free_cell = base - len(code.co_freevars)
    local_names = [*dict.fromkeys((*code.co_varnames, *code.co_cellvars))]
    keyword_names: tuple[str, ...] = ()
    for instruction in dis.get_instructions(code):
        name, offset, argument = instruction.opname, instruction.offset, instruction.argval
        top, index = base + depths.get(offset, 0), instruction.arg or 0
        if offset not in depths or (is_wrapper and name != "CALL"):
            continue
        if name == "KW_NAMES":  # Python 3.12 keeps them off the stack.
            keyword_names = code.co_consts[index]
        elif name in _CALL_METHODS:
            count = 1 - dis.stack_effect(instruction.opcode, instruction.arg)
            method = _Monitor.detect_compiled_code if is_wrapper else _CALL_METHODS[name]
            yield offset, (method, top - count, count, keyword_names)
            keyword_names = ()
        elif name.endswith("_DEREF") and index >= first_free_cell:
            method = _Monitor.load_cell if name.startswith("LOAD") else _Monitor.store_cell
            yield offset, (method, index, 1, argument)
        elif name == "MAKE_FUNCTION" and code.co_cellvars:
            yield (
                offset,
                (_Monitor.make_function, 0, 0, [*map(local_names.index, code.co_cellvars)]),
            )
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            yield offset, (_Monitor.load_item, top - 2, 2, None)
        elif name in _METHODS and not (name.startswith("POP_JUMP") and "TO_BOOL" in dis.opmap):
            method, count = _METHODS[name]
            count += name == "FORMAT_VALUE" and bool(index & 4)  # It has a format specification.
            argument = instruction.argrepr if name.endswith("_OP") else argument
            yield offset, (method, top - count, count, argument)


# By the `id` of a code object: that object, whether it is ignored, and its steps by offset.
_plans: dict[int, tuple[CodeType, bool, dict[int, _Step]]] = {}
_monitors: list[_Monitor] = []


def _get_plan(frame: FrameType) -> tuple[CodeType, bool, dict[int, _Step]]:
    code = frame.f_code
    if (plan := _plans.get(id(code))) is None:
        module = f"{frame.f_globals.get('__name__')}."
        is_ignored = (module + code.co_name).startswith((*_IGNORED_MODULES, *_IGNORED_FUNCTIONS))
        steps = () if is_ignored else _plan_steps(code, module.startswith(_WRAPPER_MODULES))
        plan = _plans[id(code)] = code, is_ignored, dict(steps)
    return plan


def _is_monitored(frame: FrameType | None) -> bool:
    while frame is not None and not (_plans.get(id(frame.f_code)) or _get_plan(frame))[1]:
        frame = frame.f_back
    return frame is not None and frame.f_code is call_monitored.__code__


def _on_instruction(code: CodeType, offset: int) -> object:
    monitor = _monitors[-1] if _monitors else None
    is_own_thread = monitor is not None and monitor.thread == threading.get_ident()
    if (plan := _plans.get(id(code))) is None:
        if not is_own_thread:
            return None
        plan = _get_plan(sys._getframe(1))
    if (step := plan[2].get(offset)) is None:
        return sys.monitoring.DISABLE
    if monitor is not None and is_own_thread:
        monitor.run_step(sys._getframe(1), step)
    return None


@functools.cache
def _reserve_tool_id() -> int:
    if not _value_stack.is_supported():
        raise NotReplayable("cannot be monitored on this version of Python")
    # The other four are assigned to debuggers, coverage tools, profilers and optimizers.
    for tool_id in 4, 3:
        if sys.monitoring.get_tool(tool_id) is None:
            sys.monitoring.use_tool_id(tool_id, "cudaflow")
            event = sys.monitoring.events.INSTRUCTION
            sys.monitoring.register_callback(tool_id, event, _on_instruction)
            return tool_id
    raise NotReplayable("cannot be monitored, because other tools have sys.monitoring's ids")


@contextlib.contextmanager
def monitor_accesses(state: ReadSet, calls: CallAnalyzer) -> Iterator[None]:
    """Report what this thread's `call_monitored` does. The caller holds the capture lock."""
    tool_id = _reserve_tool_id()
    try:
        _monitors.append(_Monitor(state, calls))
        sys.monitoring.set_events(tool_id, sys.monitoring.events.INSTRUCTION)
        yield
    finally:
        sys.monitoring.set_events(tool_id, 0)
        _monitors.clear()
    if state.failure is not None:  # The function has swallowed it.
        raise state.failure
