"""An optimizer's hyperparameters as device inputs, so that one graph serves a whole schedule.

During a capture, each one that has been seen to vary is a float that records its arithmetic. An
operator that takes the result gets a device scalar instead. Any other use specializes it: the
graph then depends on its value, as on any other float.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._fallback import call_monitored
from ._locations import DictItem, Location

_HYPERPARAMETERS = "lr", "betas", "momentum", "weight_decay"
# In these types, a device scalar has the precision in which a kernel would use the number.
_DTYPES = torch.float32, torch.float64
_MAX_SCALAR_COUNT = 4096


def is_hyperparameter(location: Location) -> bool:
    is_known = type(location) is DictItem and location.key in _HYPERPARAMETERS
    return is_known and "params" in location.owner and _is_float_or_pair(location.read())


def _is_float_or_pair(value: Any) -> bool:
    is_pair = type(value) is tuple and len(value) == 2
    return all(isinstance(item, float) for item in (value if is_pair else (value,)))


class SymbolicFloat(float):
    """`evaluate` gives its value at a later call."""

    __slots__ = ("evaluate", "inputs")
    evaluate: Callable[[], Any]
    inputs: ScalarInputs

    def specialize(self) -> float:
        value = float.__float__(self) + 0
        self.inputs.conditions[id(self), None] = self.evaluate, value
        return value

    def __hash__(self) -> int:
        return hash(self.specialize())

    def __bool__(self) -> bool:
        return self != 0.0


NUMBER_TYPES = bool, int, float, SymbolicFloat


def _define_operator(name: str, function: Any, is_reflected: bool = False) -> None:
    def method(self: SymbolicFloat, *others: Any) -> Any:
        if not all(type(other) in NUMBER_TYPES for other in others):
            return NotImplemented
        return self.inputs.apply(function, (*others, self) if is_reflected else (self, *others))

    setattr(SymbolicFloat, f"__{name}__", method)


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    _define_operator(_name, getattr(operator, _name))
    _define_operator(f"r{_name}", getattr(operator, _name), is_reflected=True)
for _name in "neg", "pos", "eq", "ne", "lt", "le", "gt", "ge":
    _define_operator(_name, getattr(operator, _name))


class ScalarInputs:
    """The symbolic floats of one capture, and the device buffers that hold their values."""

    def __init__(self, locations: Iterable[Location], device: Any) -> None:
        self.locations = list(filter(is_hyperparameter, locations))
        self.device = device
        # What the capture relied on: a function, and the result that it must have.
        self.conditions: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._symbols: dict[Hashable, Any] = {}
        self._indices: dict[Any, dict[Callable[[], Any], int]] = {}
        self.buffers = {
            dtype: torch.zeros(_MAX_SCALAR_COUNT, dtype=dtype, device=device)
            for dtype in (_DTYPES if self.locations else ())
        }

    def _create_symbol(self, key: Hashable, evaluate: Callable[[], Any], value: float) -> Any:
        symbol = self._symbols[key] = SymbolicFloat(value)
        symbol.evaluate, symbol.inputs = evaluate, self
        return symbol

    def apply(self, function: Any, operands: Sequence[Any]) -> Any:
        key = function, *(id(x) if type(x) is SymbolicFloat else repr(x) for x in operands)
        if key in self._symbols:
            return self._symbols[key]
        value = function(*(x.real if type(x) is SymbolicFloat else x for x in operands))
        getters = [getattr(x, "evaluate", None) or (lambda x=x: x) for x in operands]

        def evaluate() -> Any:
            return function(*map(operator.call, getters))

        if type(value) is float:
            return self._create_symbol(key, evaluate, value)
        self.conditions[key] = evaluate, value
        return value

    @contextlib.contextmanager
    def substitute(self) -> Iterator[None]:
        """Put symbols in the locations for the duration of the block."""
        with contextlib.ExitStack() as stack:
            for location in self.locations:
                stack.callback(location.write, value := location.read())
                location.write(self._create_sources(location, value))
            if self.locations:
                stack.enter_context(_RewritingMode(self))
            yield

    def _create_sources(self, location: Location, value: Any) -> Any:
        def get_kind() -> object:
            return is_hyperparameter(location), type(location.read()) is tuple

        def get_item(index: int) -> float:
            return float(location.read()[index])

        self.conditions[location] = get_kind, get_kind()
        if type(value) is not tuple:
            return self._create_symbol(location, lambda: float(location.read()), value)
        getters = (functools.partial(get_item, index) for index in range(len(value)))
        return tuple(self._create_symbol(getter, getter, getter()) for getter in getters)

    def get_tensor(self, symbol: SymbolicFloat, dtype: Any) -> Any:
        indices = self._indices.setdefault(dtype, {})
        return self.buffers[dtype][indices.setdefault(symbol.evaluate, len(indices))]

    def load(self) -> None:
        for dtype, indices in self._indices.items():
            values = torch.tensor(list(map(operator.call, indices)), dtype=dtype, device="cpu")
            self.buffers[dtype][: len(values)].copy_(values, non_blocking=True)


def _scale(tensors: Any, scalar: Any) -> Any:
    is_list = isinstance(tensors, list | tuple)
    return torch._foreach_mul(tensors, scalar) if is_list else tensors * scalar


def _rewrite_call(name: str, function: Any, operands: list[Any], scalar: Any) -> Any:
    """Call an equivalent of `function(*operands, scalar)` that accepts a tensor as the scalar."""
    match name.strip("_"), operands:
        case "mul" | "rmul" | "imul" | "div" | "truediv" | "foreach_mul" | "foreach_div", [target]:
            return function(target, scalar)
        case "add" | "radd" | "sub" | "rsub" | "pow", [target]:
            return function(target, scalar)
        case "rpow", [exponent]:
            return torch.pow(scalar, exponent)
        case "rdiv" | "rtruediv", [divisor]:
            return divisor.reciprocal() * scalar
        case "lerp", [start, end]:
            return function(start, end, scalar)
        case "add" | "sub" | "foreach_add" | "foreach_sub", [target, other]:
            return function(target, _scale(other, scalar))
        case "addcmul" | "addcdiv" | "foreach_addcmul" | "foreach_addcdiv", [target, left, right]:
            return function(target, _scale(left, scalar), right)
        case "foreach_lerp", [start, end] if name.endswith("_"):
            return torch._foreach_add_(start, _scale(torch._foreach_sub(end, start), scalar))
    return NotImplemented


def specialize_symbols(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(specialize_symbols, value))
    return value.specialize() if type(value) is SymbolicFloat else value


def has_symbols(value: Any) -> bool:
    is_sequence = type(value) in (list, tuple)
    return any(map(has_symbols, value)) if is_sequence else type(value) is SymbolicFloat


class _RewritingMode(TorchFunctionMode):
    def __init__(self, inputs: ScalarInputs) -> None:
        self._inputs = inputs

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if has_symbols([*args, *kwargs.values()]):
            if (result := self._rewrite(function, args, kwargs)) is not NotImplemented:
                return result
            args = specialize_symbols(args)
            kwargs = {name: specialize_symbols(value) for name, value in kwargs.items()}
        return call_monitored(function, *args, **kwargs)

    def _rewrite(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, inputs = function.__name__, self._inputs
        if name.startswith("_fused_") and type(kwargs.get("lr")) is SymbolicFloat:
            others = {key: specialize_symbols(kwargs[key]) for key in kwargs.keys() - {"lr"}}
            return function(*args, lr=inputs.get_tensor(kwargs["lr"], torch.float32), **others)
        *operands, symbol = [*args, *kwargs.values()]
        if is_power := name == "_foreach_pow" and len(args) == 2:
            symbol, *operands = args
        tensors = [
            t for item in operands for t in (item if type(item) in (list, tuple) else [item])
        ]
        kinds = {isinstance(t, torch.Tensor) and (t.dtype, t.device) for t in tensors}
        is_supported = any(kinds == {(dtype, inputs.device)} for dtype in _DTYPES)
        if not (is_supported and type(symbol) is SymbolicFloat and kwargs.keys() <= _KEYWORDS):
            return NotImplemented
        scalar = inputs.get_tensor(symbol, tensors[0].dtype)
        if is_power and not any(tensor.ndim for tensor in tensors):  # Adam's step counts.
            return [power.detach() for power in torch.pow(scalar, torch.stack(tensors))]
        return _rewrite_call(name, function, operands, scalar)


_KEYWORDS = {"alpha", "value", "weight"}
