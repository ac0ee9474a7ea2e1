"""The cost of importing, and host memory."""

import compileall
import subprocess
import sys
import tracemalloc

import cudaflow as cf

from .timing import Timing, heading, resident_bytes, row

IMPORT = """
import time, numpy, attrs, cuda.bindings.runtime, cuda.bindings.nvrtc
began = time.perf_counter()
import cudaflow
print(1000 * (time.perf_counter() - began))
"""


def run():
    heading("Import time and host memory", "", "")
    compileall.compile_dir(cf.__path__[0], quiet=1)  # As installing does.
    samples = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(6)]
    row("`import cudaflow` after NumPy, attrs and the bindings, ms", Timing(samples[1:]))

    add = cf.Kernel("__global__ void add(int* x, int n) { *x += n; }", "add")
    stream, x, graph, node = cf.Stream(), cf.DeviceMemory(1, "i4"), cf.Graph(), None
    tracemalloc.start()
    for i in range(20_000):
        node = graph.add_kernel(add, x, i, grid=1, block=1, after=node)
    row("Python's bytes for a kernel node", tracemalloc.get_traced_memory()[0] // 20_000)
    tracemalloc.stop()
    before = resident_bytes()
    for i in range(100_000):
        node = graph.add_kernel(add, x, i, grid=1, block=1, after=node)
    row("resident bytes for one, with the driver's", (resident_bytes() - before) // 100_000)

    for launches in 100_000, 1_000_000:
        before = resident_bytes()
        for i in range(launches):
            stream.launch(add, x, i, grid=1, block=1)
    row(
        "growth over a million launches that nobody waits for, KiB",
        (resident_bytes() - before) >> 10,
    )
