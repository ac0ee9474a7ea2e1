"""Kernels and small helpers that many tests use."""

import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cudaflow as cf

ROOT = Path(__file__).parent.parent

SOURCE = """
extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned int);

extern "C" __global__ void axpy(float* y, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void add(int* x, int amount) { atomicAdd(x, amount); }
// Appends a decimal digit, so that the result spells the order of the launches.
extern "C" __global__ void digit(int* x, int d) { *x = *x * 10 + d; }
extern "C" __global__ void set_condition(unsigned long long handle, const int* value) {
    cudaGraphSetConditional(handle, *value);
}
extern "C" __global__ void nothing() {}
"""

compiled = {}


def kernel(name):
    if name not in compiled:
        compiled[name] = cf.Kernel(SOURCE, name, device=0)
    return compiled[name]


def single(name, *args):
    """A launch of one thread."""
    return kernel(name).bind(*args, grid=1, block=1)


def add(x, amount=1):
    return single("add", x, amount)


def digit(x, d):
    return single("digit", x, d)


def ints(*values, **options):
    return cf.DeviceMemory.from_numpy(np.array(values, "i4"), **options)


def read(memory):
    """The one element, or the list of them."""
    array = memory.to_numpy()
    return array.item() if array.size == 1 else array.tolist()


def run(graph, stream, times=1, **flags):
    with graph.instantiate(**flags) as executable:
        for _ in range(times):
            executable.launch(stream)
        stream.synchronize()


class ByInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def labels(nodes):
    return [node.label for node in nodes]


def links(graph):
    """The edges as a set of strings, each of two labels."""
    return {f"{source.label}{target.label}" for source, target in graph.edges}


def chain(x, *digits):
    graph, node = cf.Graph(), None
    for d in digits:
        node = graph.add_kernel(digit(x, d), after=node, label=str(d))
    return graph


@contextlib.contextmanager
def held(stream):
    """Keep the work that the block queues on `stream` from running until the block ends."""
    # Loading a kernel waits for the device, so it cannot happen in the block.
    for name in "add", "digit":
        kernel(name)
    opened, in_time = threading.Event(), []
    stream.call(lambda: in_time.append(opened.wait(20)))
    try:
        yield
    finally:
        opened.set()
    assert False not in in_time, "something in the block waited for the held stream"


def in_thread(function):
    """Return or raise what `function` does in another thread."""

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def command(*args, **env):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
        cwd=ROOT,
    )


def python(script, **env):
    """The output of a script that must exit cleanly and quietly in a process of its own."""
    prelude = "import numpy as np, cudaflow as cf\nfrom kit import *\n"
    done = command("-c", prelude + textwrap.dedent(script), **env)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout.strip()


NO_GPU = {"CUDAFLOW_SIMULATE": "0", "CUDA_VISIBLE_DEVICES": ""}


def in_threads(count, function):
    with ThreadPoolExecutor(count) as pool:
        return [future.result() for future in [pool.submit(function) for _ in range(count)]]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()
