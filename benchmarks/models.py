"""cudaflow.torch.graphed beside torch.cuda.graph and torch.compile, in fp16 without gradients."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torchvision.models
import transformers
from torch import nn

from cudaflow.torch import graphed

from .timing import heading, interleave, row


class Towers(nn.Module):
    def __init__(self):
        super().__init__()

        def tower():
            sizes = (256, 512), (512, 512), (512, 256)
            layers = (layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU()))
            return nn.Sequential(*layers, nn.Linear(256, 64))

        self.towers, self.head = nn.ModuleList(tower() for _ in range(8)), nn.Linear(512, 64)

    def forward(self, x):
        return self.head(torch.cat([tower(x) for tower in self.towers], 1))


class FirstOutput(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def vision(name, side, **options):
    shape = 1, 3, side, side
    return getattr(torchvision.models, name)(**options), lambda: torch.randn(shape).half()


def llama():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(num_attention_heads=9, num_key_value_heads=3, **sizes)
    model = FirstOutput(transformers.LlamaForCausalLM(config), use_cache=False)
    return model, lambda: torch.randint(1000, (1, 1))


def bert():
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=4))
    return FirstOutput(model), lambda: torch.randint(1000, (2, 64))


# The first five are those that the scheduler was designed on.
MODELS = {
    "8 MLP towers": lambda: (Towers(), lambda: torch.randn(32, 256).half()),
    "GoogLeNet": lambda: vision("googlenet", 224, aux_logits=False, init_weights=False),
    "Inception v3": lambda: vision("inception_v3", 299, aux_logits=False, init_weights=False),
    "ResNet-50": lambda: vision("resnet50", 224),
    "Llama, one token": llama,
    "BERT, 4 layers": bert,
    "SqueezeNet": lambda: vision("squeezenet1_1", 224),
    "ShuffleNet v2": lambda: vision("shufflenet_v2_x1_0", 224),
}


def build(name):
    torch.manual_seed(0)
    model, make = MODELS[name]()
    return model.half().cuda().eval(), lambda: make().cuda()


def reserved_by(capture):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    result = capture()
    torch.cuda.empty_cache()
    return result, (torch.cuda.memory_reserved() - before) >> 20


def stock_graph(fn, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph.result = fn(x)
    return graph


def sampler(call, times=20):
    def sample():
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(times):
            call()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - began) / times

    return sample


def prepare(name, is_compiled):
    """The sides to time, the memory of the two graphs, and how many of 200 replays were equal."""
    model, make = build(name)
    x, baseline = make(), torch.compile(model, dynamic=False) if is_compiled else model
    if is_compiled:  # First, since it frees the cuBLAS workspace that the stock graph uses.
        overhead = torch.compile(model, mode="reduce-overhead", dynamic=False)
        for _ in range(3):
            overhead(x)
    for _ in range(2):
        baseline(x)
    # cuBLAS's workspaces last as long as the process, and are left out on both sides.
    multiply, square = graphed(torch.mm), torch.ones(8, 8, device="cuda").half()
    multiply(square, square), multiply(square, square), stock_graph(lambda y: y @ y, square)
    stock, stock_memory = reserved_by(lambda: stock_graph(baseline, x))
    fast, serial = (
        graphed(model, compile=is_compiled, parallel=p, strict=True) for p in (True, False)
    )
    fast(x), serial(x)
    _, memory = reserved_by(lambda: fast(x).shape)
    bits = (
        tuple(f(y).view(torch.int16) for f in (fast, serial)) for y in (make() for _ in range(200))
    )
    equal = sum(torch.equal(*pair) for pair in bits)
    replay = fast._graph_cache._latest.instance.recording.replay
    sides = {"stock": stock.replay, "replay": replay, "call": lambda: fast(x)}
    if is_compiled:
        sides["reduce-overhead"] = lambda: overhead(x)
    return sides, f"{stock_memory} / {memory}", equal


turns = []


def share(*primitives):
    turns[:] = primitives
    torch.set_num_threads(2)


def measure(name, is_compiled):
    """In a process of its own. All compile at once, and then take turns on a quiet GPU."""
    everyone, turn = turns
    try:
        with torch.no_grad():
            sides, *facts = prepare(name, is_compiled)
            torch.cuda.synchronize()
            everyone.wait()
            with turn:
                timings = interleave({key: sampler(call) for key, call in sides.items()}, 5)
            everyone.wait()
    except BaseException:
        everyone.abort()
        raise
    stock, replay, *calls = timings.values()
    gain = stock / replay
    return gain, [str(cell) for cell in (name, stock, replay, f"{gain:.2f}×", *calls, *facts)]


def table(is_compiled):
    baseline = "`torch.compile` + graph" if is_compiled else "`torch.cuda.graph`"
    extra = ["a call with `reduce-overhead`"] * is_compiled
    columns = baseline, "replay", "gain", "a whole call", *extra, "MiB, theirs / ours"
    heading(f"`graphed(compile={is_compiled})`, in µs", "", *columns, "equal of 200")
    context, gains = multiprocessing.get_context("spawn"), []
    shared = context.Barrier(len(MODELS)), context.Lock()
    with ProcessPoolExecutor(len(MODELS), context, share, shared) as pool:
        for gain, cells in pool.map(measure, MODELS, [is_compiled] * len(MODELS)):
            gains.append(gain)
            row(*cells)
    parts = {
        "first five": gains[:5],
        "same without the towers": gains[1:5],
        "last three": gains[5:],
    }
    print()
    for label, part in parts.items():
        print(f"- Geometric mean of the {label}: {statistics.geometric_mean(part):.2f}×")


def run():
    table(False)
    table(True)
