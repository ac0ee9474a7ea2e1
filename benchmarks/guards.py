"""What `graphed`'s checks of Python state cost, and what it costs when it cannot replay."""

import functools
import random
import time
import warnings

import torch
import transformers
from torch import nn

from cudaflow.torch import EagerFallbackWarning, graphed

from .models import sampler
from .timing import heading, interleave, row


def create_decode_step():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=32, **sizes)
    model = transformers.LlamaForCausalLM(config).cuda().eval()
    cache = transformers.StaticCache(config=config, max_cache_len=4096)
    token = torch.ones(1, 1, dtype=torch.long, device="cuda")
    model(token, past_key_values=cache)
    return lambda: model(token, position_ids=token, past_key_values=cache).logits


def measure_seconds(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compile_to_constant(graph_module, inputs):
    """A Dynamo back end that leaves only the guards and the call to be timed."""
    outputs = graph_module(*inputs)
    return lambda *args: outputs


def report_guards():
    step = create_decode_step()
    dynamo, fast = torch.compile(step, backend=compile_to_constant), graphed(step, strict=True)
    dynamo()
    first_replay = measure_seconds(lambda: (fast(), fast()))
    guards = fast._graph_cache._latest.contents[1]
    timings = interleave({"cudaflow": sampler(guards.check), "Dynamo": sampler(dynamo)})
    with torch.compiler.config.patch(force_disable_caches=True):
        compilation = measure_seconds(torch.compile(create_decode_step()))
    heading("A 32-layer Llama", "", "`graphed`", "`torch.compile`")
    row("guards, in µs", *timings.values())
    row("to the first replay or compiled call, in s", f"{first_replay:.2f}", f"{compilation:.2f}")


def report_whole_runs():
    layers = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.GELU())]
    model, data = nn.Sequential(*layers).cuda(), torch.randn(4096, 64).cuda()
    generator = random.Random(0)
    batches = [(data[: generator.randint(1, 4096)],) for _ in range(2000)]
    programs = {
        "shapes that do not recur": (model, batches),
        "a host sync": (lambda x: model(x).sum().item(), [(data[:8],)] * 2000),
        "50 float time steps, 40 times": (
            lambda x, step: model(x * step),
            [(data[:8], index / 50) for index in range(50)] * 40,
        ),
    }

    def run_calls(wrap, function, calls):
        wrapped = wrap(function)
        return 1000 * measure_seconds(lambda: [wrapped(*args) is None for args in calls])

    heading("Whole runs, captures included, in ms", "", "eager", "`graphed`", "ratio")
    for name, program in programs.items():
        wraps = {"eager": lambda function: function, "graphed": graphed}
        sides = {key: functools.partial(run_calls, wrap, *program) for key, wrap in wraps.items()}
        eager, fast = interleave(sides, 3).values()
        row(name, eager, fast, f"{eager / fast:.2f}×")


def run():
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=EagerFallbackWarning):
        report_guards()
        report_whole_runs()
