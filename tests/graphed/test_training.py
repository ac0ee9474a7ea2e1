"""Training steps: gradients, optimizers and their schedules."""

import copy
import functools
import warnings

import pytest
import torch
from scenarios import (
    create_mlp,
    create_step,
    flatten_parameters,
    get_device,
    randn,
    repeat,
    scenario,
)
from torch import optim
from torch.optim import lr_scheduler

from cudaflow.torch import EagerFallbackWarning

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1, nesterov=True),
    "Adam": functools.partial(optim.Adam, weight_decay=0.1, capturable=True),
    "AdamW": functools.partial(optim.AdamW, capturable=True),
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.9, eps=1e-2, capturable=True),
}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_cycle_needs_two_graphs(name, foreach, graphed, torch_device):
    @scenario(grad=True, max_captures=2)
    def run(wrap):
        model = create_mlp()
        optimizer = OPTIMIZERS[name](model.parameters(), foreach=foreach)
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=12)
        step = wrap(create_step(model, optimizer))
        for _ in range(10):
            yield step(randn()), flatten_parameters(model)
            schedule.step()
        yield type(optimizer.param_groups[0]["lr"]) is float

    run(graphed, torch_device)


@scenario(grad=True)
def test_learning_rate_that_is_also_used_in_python(wrap):
    def train_step(x):
        rate = optimizer.param_groups[0]["lr"]
        return inner(x) * round(rate, 2) * (2 if rate > 0.05 else 3), rate

    model = create_mlp()
    optimizer = optim.SGD(model.parameters())
    inner, step = create_step(model, optimizer), wrap(train_step)
    for optimizer.param_groups[0]["lr"] in 0.1, 0.2, 0.01:
        yield from repeat(step)


@scenario(grad=True, max_captures=3)
def test_momentum_that_reaches_zero(wrap):
    model = create_mlp()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step = wrap(create_step(model, optimizer))
    for optimizer.param_groups[0]["momentum"] in 0.9, 0.5, 0.0, 0.7:
        yield from repeat(step)
    yield optimizer.state_dict()["state"]


@scenario(grad=True, max_captures=3)
def test_gradient_accumulation(wrap):
    model = create_mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    backward = wrap(lambda x: model(x).square().mean().backward())
    update = wrap(lambda: (optimizer.step(), optimizer.zero_grad()))
    for _ in range(8):
        list(repeat(backward, count=3))
        update()
        yield flatten_parameters(model)


@pytest.mark.parametrize("keep", [lambda g: g, torch.Tensor.detach, lambda g: g[0]])
def test_retained_gradient_is_not_overwritten(keep, graphed, torch_device):
    @scenario(grad=True, max_captures=2)
    def run(wrap):
        model, kept = create_mlp(), []
        backward = wrap(lambda x: (model.zero_grad(), model(x).sum().backward()))
        for _ in range(6):
            backward(randn())
            kept.append(keep(model[0].weight.grad))
        yield kept

    run(graphed, torch_device)


@scenario(grad=True)
def test_optimizer_and_hooks_changed(wrap):
    model = create_mlp()
    optimizer = optim.Adam(model[2].parameters(), 0.05, capturable=True)
    inner = create_step(model, optimizer)
    yield from repeat(step := wrap(lambda x: (model.zero_grad(), inner(x))[1]))
    checkpoint = copy.deepcopy(optimizer.state_dict())
    for change in (
        lambda: None,
        lambda: optimizer.load_state_dict(checkpoint),
        lambda: optimizer.add_param_group({"params": model[0].parameters()}),
        lambda: model[2].weight.register_hook(torch.neg),
        lambda: model[0].requires_grad_(False),
    ):
        change()
        yield from repeat(step)
        yield flatten_parameters(model)


@scenario(grad=True, max_captures=1)
def test_gradient_scaler_and_clipping(wrap):
    def train_step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer), scaler.update()

    model, scaler = create_mlp(), torch.amp.GradScaler(get_device(), growth_interval=2)
    optimizer = optim.AdamW(model.parameters(), 0.05, fused=True, capturable=True)
    yield list(repeat(wrap(train_step), count=6)), flatten_parameters(model), scaler.get_scale()


@scenario("host|capturable", grad=True)
def test_optimizer_that_counts_steps_on_the_host(wrap):
    model = create_mlp()
    optimizer = optim.Adagrad(model.parameters(), 0.1)
    yield from repeat(wrap(create_step(model, optimizer)), count=6)
    yield optimizer.state_dict()["state"]


@scenario("which it also reads", grad=True)
def test_scheduler_stepped_inside(wrap):
    model = create_mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    schedule, inner = lr_scheduler.StepLR(optimizer, 3), create_step(model, optimizer)
    yield from repeat(wrap(lambda x: (inner(x), schedule.step())[0]), count=8)


@scenario("requires a gradient", grad=True)
def test_backward_outside_the_function(wrap):
    fast = wrap(model := create_mlp())
    for _ in range(4):
        fast(randn()).sum().backward()
        yield model[0].weight.grad


@scenario("graph from before the call", grad=True)
def test_backward_through_an_earlier_forward_pass(wrap):
    model = create_mlp()
    hidden = model(randn())
    list(repeat(wrap(lambda x: (hidden * x).sum().backward(retain_graph=True)), count=6))
    yield model[0].weight.grad


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("transform", ["grad", "jacrev", "jacfwd", "hessian"])
def test_function_transforms(transform, graphed, torch_device):
    weight = torch.randn(4, 4, device=torch_device)
    function = getattr(torch.func, transform)(lambda x: (weight @ x).tanh().square().sum())
    fast = graphed(function)
    with warnings.catch_warnings(action="ignore", category=EagerFallbackWarning):
        for x in torch.randn(5, 4, device=torch_device):
            torch.testing.assert_close(fast(x.clone()), function(x))


@scenario(grad=True)
def test_custom_autograd_function(wrap):
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: x * 2)

    model = create_mlp()
    optimizer = optim.SGD(model.parameters(), 0.1)
    yield from repeat(wrap(create_step(lambda x: Double.apply(model(x)), optimizer)))


@scenario("`grad` of a tensor argument")
def test_gradient_of_an_argument(wrap):
    update, weight = wrap(lambda w: w if w.grad is None else w.sub_(w.grad)), randn()
    weight.grad = randn()
    yield list(repeat(update, weight))


def test_replay_increments_versions(graphed, torch_device):
    weight, x = torch.ones(2, 1, device=torch_device)
    x = x.clone()
    increment = graphed(lambda: x.add_(1))
    increment(), increment()
    loss = weight.clone().requires_grad_() * x
    increment()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert increment.get_stats().replay_count == 2
