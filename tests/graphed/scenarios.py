"""Comparing a program's observations under `graphed` with those in eager mode.

A scenario is a generator. It takes a function that wraps callables, and yields what it observes.
"""

import contextvars
import random
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from cudaflow.torch import EagerFallbackWarning

_device = contextvars.ContextVar("device")
get_device = _device.get


def _observe(generate, wrap, grad):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    with torch.set_grad_enabled(grad):
        return [
            tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().clone(), observation)
            for observation in generate(wrap)
        ]


def scenario(cause=None, *, grad=False, max_captures=None, host_cause=None):
    """With a `cause`, a warning must match it. Otherwise there is none, and each graph is reused.

    `host_cause` is the cause on a GPU alone, where host tensors are not the device's.
    """

    def decorate(generate):
        def test(graphed, torch_device):
            def wrap(function, **options):
                wrappers.append(graphed(function, **options))
                return wrappers[-1]

            wrappers = []
            _device.set(torch_device)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                expected = _observe(generate, lambda function, **_: function, grad)
                actual = _observe(generate, wrap, grad)
            torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)
            messages = [str(w.message) for w in caught if w.category is EagerFallbackWarning]
            all_stats = [wrapper.get_stats() for wrapper in wrappers]
            if pattern := cause or (torch_device != "cpu" and host_cause):
                assert len(messages) == 1, messages
                assert re.search(pattern, messages[0]), messages
            else:
                assert not messages, messages[0]
                assert all(stats.replay_count > stats.capture_count for stats in all_stats)
            assert not max_captures or all(s.capture_count <= max_captures for s in all_stats)

        return test

    return decorate


def require(name):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(name)


def randn(*shape):
    return torch.randn(shape or (4, 8), device=get_device())


def repeat(function, *args, count=4, **kwargs):
    """Yield the results of `count` calls. Without arguments, each call gets a new random one."""
    for _ in range(count):
        yield function(*(args or [randn()]), **kwargs)


def create_mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(get_device())


def flatten_parameters(model):
    return nn.utils.parameters_to_vector(model.parameters())


def create_step(model, optimizer):
    def train_step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return train_step
