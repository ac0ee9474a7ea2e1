"""Python state that changes between calls, or that a call changes."""

import collections
import contextvars
import dataclasses
import functools
import io
import itertools
import os
import random
import sys
import threading
import time
import types
from unittest import mock

import attrs
import numpy as np
import pytest
import torch
from scenarios import create_mlp, get_device, randn, repeat, scenario
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

GAIN = 1.0


class Scaled(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x * self.gain


@attrs.define(eq=False)
class Slotted:
    value: object = None


def create_attribute(holder):
    return lambda: holder.value, functools.partial(setattr, holder, "value")


def create_item(container, key):
    return lambda: container[key], functools.partial(container.__setitem__, key)


def create_cell():
    def set_value(new):
        nonlocal value
        value = new

    value = None
    return lambda: value, set_value


def create_property():
    class Holder:
        value = property(lambda self: self.private)

    holder = Holder()
    return lambda: holder.value, functools.partial(setattr, holder, "private")


def create_context_variable():
    variable = contextvars.ContextVar("variable")
    return variable.get, variable.set


def create_iterated_dict():
    table = {}
    return lambda: sum(table.values()), lambda value: table.update(key=value)


def create_dynamic_attribute():
    holder = types.SimpleNamespace()
    return lambda: vars(holder)["value"], functools.partial(setattr, holder, "value")


LOCATIONS = {
    "attribute": lambda: create_attribute(types.SimpleNamespace()),
    "class attribute": lambda: create_attribute(type("Holder", (), {})),
    "module attribute": lambda: create_attribute(nn.Module()),
    "slot": lambda: create_attribute(Slotted()),
    "thread-local": lambda: create_attribute(threading.local()),
    "list": lambda: create_item([None], 0),
    "deque": lambda: create_item(collections.deque([None]), -1),
    "dict": lambda: create_item({}, "key"),
    "UserDict": lambda: create_item(collections.UserDict(), "key"),
    "cell": create_cell,
    "property": create_property,
    "context variable": create_context_variable,
    "iterated dict": create_iterated_dict,
    "vars": create_dynamic_attribute,
}


@pytest.mark.parametrize("location", LOCATIONS)
@pytest.mark.parametrize("create_value", [random.random, randn])
def test_replaced_value(location, create_value, graphed, torch_device):
    @scenario(max_captures=2)
    def run(wrap):
        get_value, set_value = LOCATIONS[location]()
        fast = wrap(lambda x: x * get_value())
        for _ in range(2):
            set_value(create_value())
            yield from repeat(fast)

    run(graphed, torch_device)


@pytest.mark.parametrize("location", ["attribute", "module attribute", "slot", "dict", "cell"])
def test_stored_tensor_is_never_overwritten(location, graphed, torch_device):
    @scenario(max_captures=2)
    def run(wrap):
        get_value, set_value = LOCATIONS[location]()
        fast = wrap(lambda x: (set_value(x * 2), get_value() + 1)[1])
        yield [(fast(randn(rows, 2)), get_value()) for rows in (2, 3) * 4]

    run(graphed, torch_device)


@scenario()
def test_global(wrap):
    yield from repeat(fast := wrap(lambda x: x * GAIN))
    with mock.patch.object(sys.modules[__name__], "GAIN", 2.0):
        yield from repeat(fast)


@scenario()
def test_instance_attribute_shadows_the_class(wrap):
    yield from repeat(fast := wrap(module := Scaled()))
    with mock.patch.object(Scaled, "gain", 3.0):
        yield from repeat(fast)
    module.gain = 5.0
    yield from repeat(fast)


@scenario(max_captures=1)
def test_equal_value_in_a_new_object(wrap):
    fast = wrap(module := Scaled())
    for _ in range(6):
        module.gain = float("2.5")
        yield fast(randn())


@scenario(max_captures=2)
def test_equal_list_in_a_new_object_is_still_guarded(wrap):
    config = types.SimpleNamespace(scales=None)
    fast = wrap(lambda x: x * sum(config.scales))
    for config.scales in [1, 2], [1, 2], [1, 2]:
        yield from repeat(fast)
    config.scales[0] = 5
    yield from repeat(fast)


@scenario()
def test_environment_variable(wrap):
    fast = wrap(lambda x: x * float(os.environ.get("CUDAFLOW_TEST_GAIN", "1")))
    yield from repeat(fast)
    with mock.patch.dict(os.environ, CUDAFLOW_TEST_GAIN="2"):
        yield from repeat(fast)


@scenario()
def test_numpy_array_and_host_scalar_changed_in_place(wrap):
    weights, gain = np.ones(8, np.float32), torch.tensor(1.0)
    fast = wrap(lambda x: x * weights[0] * gain + torch.tensor(weights, device=x.device))
    for change in lambda: None, lambda: weights.fill(2), lambda: gain.fill_(3):
        change()
        yield from repeat(fast)


@scenario()
def test_configuration_argument_mutated(wrap):
    fast = wrap(lambda x, config: x * config.value)
    for config in type("Config", (), {})(), dataclasses.make_dataclass("Config", ["value"])(0):
        for config.value in 1.0, 2.0:
            yield from repeat(fast, randn(), config)


@scenario()
def test_generators_and_seeds(wrap):
    def add_noise(x):
        return torch.randn_like(x) + torch.poisson(x.abs(), generator)

    fast = wrap(add_noise)
    for seed in 1, 2:
        generator = torch.Generator(get_device()).manual_seed(seed)
        torch.manual_seed(seed)
        yield from repeat(fast)


@scenario()
def test_global_settings(wrap):
    linear = create_mlp()[0]
    fast = wrap(lambda x: linear(x) + torch.ones(8, device=x.device, dtype=None).sum())
    yield from repeat(fast, x := randn())
    with torch.autocast(get_device(), torch.bfloat16):
        yield from repeat(fast, x)
    try:
        torch.set_default_dtype(torch.float64)
        yield from repeat(fast, x)
    finally:
        torch.set_default_dtype(torch.float32)


@scenario()
def test_autocast_cache_does_not_keep_old_weights(wrap):
    fast = wrap(model := create_mlp())
    for _ in range(3):
        with torch.autocast(get_device(), torch.bfloat16):
            yield model(randn())
            yield from repeat(fast)
        model[0].weight.mul_(2)


def remove_weight_norm(model):
    parametrizations.weight_norm(model[0]).parametrizations.weight.original0.mul_(2)
    parametrize.remove_parametrizations(model[0], "weight")


MODEL_CHANGES = {
    "parameter": lambda model: setattr(model[0], "weight", nn.Parameter(randn(8, 8))),
    "data": lambda model: setattr(model[0].weight, "data", randn(8, 8)),
    "transpose": lambda model: setattr(model[0].weight, "data", model[0].weight.data.t()),
    "submodule": lambda model: model.__setitem__(1, nn.ReLU()),
    "append": lambda model: model.append(nn.ReLU()),
    "forward": lambda model: setattr(model[1], "forward", torch.relu),
    "class": lambda model: setattr(model[1], "__class__", nn.Sigmoid),
    "training": lambda model: model.train(),
    "dropout": lambda model: setattr(model[3].train(), "p", 0.9),
    "hook": lambda model: model[0].register_forward_hook(lambda module, args, out: out * 2),
    "double": lambda model: model.double(),
    "round trip": lambda model: model.double().cpu().float().to(get_device()),
    "assign": lambda model: model[0].load_state_dict(create_mlp()[0].state_dict(), assign=True),
    "prune": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
    "weight norm": lambda model: parametrizations.weight_norm(model[0]),
    "weight norm removed": remove_weight_norm,
}


@pytest.mark.parametrize("change", MODEL_CHANGES)
def test_model_changed(change, graphed, torch_device):
    @scenario(max_captures=2)
    def run(wrap):
        model = create_mlp().append(nn.Dropout()).eval()
        yield from repeat(fast := wrap(lambda x: model(x.to(model[2].bias.dtype))))
        MODEL_CHANGES[change](model)
        yield from repeat(fast)

    run(graphed, torch_device)


@scenario()
def test_global_module_hook(wrap):
    yield from repeat(fast := wrap(create_mlp()))
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 2):
        yield from repeat(fast)


@scenario(max_captures=1)
def test_appends_and_hook_stores_are_repeated(wrap):
    model, outputs, activations = create_mlp(), [], {}
    model[0].register_forward_hook(lambda module, args, out: activations.update(hidden=out))
    fast = wrap(lambda x: outputs.append(model(x)))
    yield [(fast(randn()), activations["hidden"]) for _ in range(5)], outputs


@scenario(max_captures=1)
def test_container_that_each_call_fills_and_renews(wrap):
    def collect(x):
        state.items.append(x * 2)
        state.items = []

    state, fast, filled = types.SimpleNamespace(items=[]), wrap(collect), []
    for _ in range(5):
        filled.append(state.items)
        fast(randn())
    yield filled, state.items


@scenario(max_captures=1)
def test_writes_to_argument_containers(wrap):
    def update(batch):
        batch["state"].value = batch.pop("x") + batch["state"].value
        batch["history"].append(batch["state"].value)

    fast, state = wrap(update), Slotted(randn())
    for _ in range(5):
        fast(batch := {"x": randn(), "state": state, "history": []})
        yield list(batch) == ["state", "history"], state.value, batch["history"][0] is state.value


@scenario("also receives as an argument")
def test_argument_container_that_is_also_state(wrap):
    def update(argument):
        argument["x"] = argument["x"] + 1
        return state["x"] * 1

    state = {"x": randn()}
    yield from repeat(wrap(update), state)


@scenario("changes `count`, which it also reads", max_captures=3)
def test_counter(wrap):
    def warm_up(x):
        nonlocal count
        count += 1
        return x * count

    count = 0
    yield from repeat(wrap(warm_up), count=20)
    yield count


@scenario("changes `meter.total`", max_captures=3)
def test_running_total(wrap):
    def accumulate(x):
        meter.total = meter.total + x.sum()

    meter = types.SimpleNamespace(total=0.0)
    yield list(repeat(wrap(accumulate), count=8)), meter.total


UNREPLAYABLE_CALLS = {
    "a list_iterator": lambda x, batches: x + next(batches),
    "`_random.Random.random`": lambda x, batches: x * random.random(),
    "numpy.random": lambda x, batches: x * np.random.rand(),
    "`time.time`": lambda x, batches: x * (time.time() > 0),
    "`print`": lambda x, batches: print(end="") or x,
    "back to the host": lambda x, batches: x * x.sum().item(),
    "reads a value": lambda x, batches: x * x.tolist()[0][0],
    "host": lambda x, batches: x * float(torch.rand(())),
    "depends on the data": lambda x, batches: x[x > 0].sum(),
}


@pytest.mark.parametrize("cause", UNREPLAYABLE_CALLS)
def test_fallback_names_the_line_and_has_each_effect_once(cause, graphed, torch_device):
    line = UNREPLAYABLE_CALLS[cause].__code__.co_firstlineno

    @scenario(rf"test_python_state.py:{line} .*{cause}")
    def run(wrap):
        def function(x):
            total.add_(torch.randn_like(x))
            log.append(x + 1)
            state["last"] = x * 2
            try:
                return UNREPLAYABLE_CALLS[cause](x, batches)
            except Exception:  # It must not catch the end of a capture.
                return None

        total, log, state, batches = randn(), [], {}, iter([1, 2, 3, 4])
        yield list(repeat(wrap(function))), total, log, state

    run(graphed, torch_device)


@scenario("back to the host")
def test_fallback_leaves_no_setting_lock_or_doubled_cleanup(wrap):
    def function(x):
        lock.acquire()
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        torch.set_grad_enabled(True)
        try:
            total = x.sum().item()
        finally:
            output.write("done")
        torch.set_grad_enabled(False)
        torch.backends.cudnn.enabled = was_enabled
        lock.release()
        return total

    lock, output = threading.RLock(), io.StringIO()
    yield list(repeat(wrap(function))), output.tell(), lock._is_owned()
    yield torch.backends.cudnn.enabled, torch.is_grad_enabled()


@scenario()
def test_cached_function_keeps_its_entries(wrap):
    get_total = functools.cache(lambda name: torch.zeros((), device=get_device()))
    fast = wrap(lambda x: get_total(name).add_(x.sum()) * 1)
    for name in "train", "test", "train":  # noqa: B007
        yield from repeat(fast)


@pytest.mark.parametrize(
    "read",
    [
        lambda table: sum(map(len, table.values())),
        lambda table: sum(itertools.chain.from_iterable(table.values())),
        lambda table: any(table.values()) + 1,
    ],
)
def test_nested_containers_read_by_builtins(read, graphed, torch_device):
    @scenario()
    def run(wrap):
        table = {"items": []}
        yield from repeat(fast := wrap(lambda x: x * read(table)))
        table["items"].append(2)
        yield from repeat(fast)

    run(graphed, torch_device)


@scenario()
def test_partial_keywords(wrap):
    fast = wrap(clamp := functools.partial(torch.clamp, min=0))
    for clamp.keywords["min"] in 0, 1:
        yield from repeat(fast)


@scenario("compares an object")
def test_argument_compared_with_a_default(wrap):
    default = {"scale": 2}
    yield from repeat(wrap(lambda x, config: x * (config is default)), randn(), default)


@scenario("back to the host")
def test_branch_on_a_tensor_in_inference_mode(wrap):
    with torch.inference_mode():
        yield list(repeat(wrap(lambda x: x + 1 if x.sum() > 0 else x - 1), count=8))


@scenario("a generator with hidden state")
def test_existing_generator(wrap):
    counter = (index for index in itertools.count())
    yield from repeat(wrap(lambda x: x * counter.send(None)))


@scenario()
def test_cache_cleared_between_calls(wrap):
    get_gain = functools.lru_cache(lambda: config.gain)
    config, fast = types.SimpleNamespace(), wrap(lambda x: x * get_gain())
    for config.gain in 2, 3:
        get_gain.cache_clear()
        yield get_gain()
        yield from repeat(fast)


@scenario()
def test_effects_before_system_exit(wrap):
    def function(x):
        log.append(x * 2)
        if len(flags):
            raise SystemExit

    log, flags = [], []
    list(repeat(fast := wrap(function)))
    flags.append("stop")
    with pytest.raises(SystemExit):
        fast(randn())
    yield log
