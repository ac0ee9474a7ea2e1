"""parallelize, rebind and profile: what they gain, and what they cost."""

import functools
import random
import time

import cupy
import numpy as np

import cudaflow as cf

from .timing import heading, interleave, on_device, row

SOURCE = """
extern "C" __global__ void axpy(float* y, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void blend(float* out, const float* a, const float* b, int n, int rounds) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        float value = a[i] + b[i];
        for (int round = 0; round < rounds; round++) value = value * 0.999f + 0.001f;
        out[i] = value;
    }
}"""
kernel = functools.cache(lambda name: cf.Kernel(SOURCE, name))


def floats(*shape, kind=cf.DeviceMemory):
    return kind.from_numpy(np.zeros(shape, "f4"))


def rows(memory):
    return [memory[i : i + 1] for i in range(len(memory))]


# A program is a list of steps: a kernel's name, its grid and its arguments; or a copy.


def chains(size):
    ys, xs = rows(floats(16, size)), rows(floats(16, size))
    pairs = zip(ys, xs, strict=True)
    return [("axpy", size // 256, y, x, 0.5, size) for y, x in pairs for _ in range(16)]


def strided_chains(size):
    ys, xs, zs = (rows(floats(8, size)) for _ in range(3))
    steps = (((y, x, z), (z, y, x)) * 4 for x, y, z in zip(xs, ys, zs, strict=True))
    return [("blend", 528, *operands, size, 0) for chain in steps for operands in chain]


def wavefront(side=16, size=4096):
    tiles = rows(floats((side + 1) ** 2, size))
    cells = (y * (side + 1) + x for y in range(1, side + 1) for x in range(1, side + 1))
    return [("blend", 16, tiles[i], tiles[i - 1], tiles[i - side - 1], size, 500) for i in cells]


def reduction(leaves=128, size=16384):
    tree = rows(floats(2 * leaves, size))
    parents = range(leaves - 1, 0, -1)
    return [("blend", 64, tree[i], tree[2 * i], tree[2 * i + 1], size, 100) for i in parents]


def pipeline(chunks=16, size=1 << 20):
    host = (rows(floats(chunks, size, kind=cf.PinnedMemory)) for _ in range(2))
    program = []
    for source, result, x, y in zip(
        *host, *(rows(floats(chunks, size)) for _ in range(2)), strict=True
    ):
        program += ("copy", x, source), ("blend", 4096, y, x, x, size, 1500), ("copy", result, y)
    return program


def capture(program, stream):
    with stream.capture(frameworks=False) as block:
        for name, *rest in program:
            if name == "copy":
                stream.copy(*rest)
            else:
                stream.launch(kernel(name), *rest[1:], grid=rest[0], block=256)
    return block.graph


def capture_with_cupy(program, stream):
    def raw(value):
        if isinstance(value, cf.Memory):
            return np.uint64(value.handle)
        return np.float32(value) if isinstance(value, float) else np.int32(value)

    kernels = {name: cupy.RawKernel(SOURCE, name) for name in ("axpy", "blend")}
    stream.begin_capture()
    for name, *rest in program:
        if name == "copy":
            cupy.cuda.runtime.memcpyAsync(
                rest[0].handle, rest[1].handle, rest[0].nbytes, 4, stream.ptr
            )
        else:
            kernels[name]((rest[0],), (256,), tuple(map(raw, rest[1:])), stream=stream)
    return stream.end_capture()


def gains():
    programs = {
        **{
            f"16 chains of 16 axpy, {n >> 10} Ki floats": functools.partial(chains, n)
            for n in (1 << 12, 1 << 16, 1 << 18, 1 << 19, 1 << 20, 1 << 22)
        },
        **{
            f"8 chains of 8 grid-stride kernels, {n >> 10} Ki floats": functools.partial(
                strided_chains, n
            )
            for n in (1 << 18, 1 << 21)
        },
        "a 16×16 wavefront": wavefront,
        "a reduction tree of 128 leaves": reduction,
        "upload, compute and download 16 chunks of 4 MiB": pipeline,
    }
    stream, theirs = cf.Stream(), cupy.cuda.Stream(non_blocking=True)
    heading("`parallelize`: a replay, in µs", "", "serial, by CuPy", "parallelized", "gain")
    for name, make in programs.items():
        program = make()
        serial = capture_with_cupy(program, theirs)
        parallel = cf.parallelize(capture(program, stream)).instantiate()
        sides = {
            "serial": on_device(cf.Stream.wrap(theirs), functools.partial(serial.launch, theirs)),
            "parallel": on_device(stream, functools.partial(parallel.launch, stream)),
        }
        before, after = interleave(sides, rounds=5).values()
        row(name, before, after, f"{before / after:.2f}×")


def rebinding():
    stream, size = cf.Stream(), 16 << 20
    y, fixed, *inputs = (floats(size) for _ in range(4))
    by_copy = capture([("axpy", size // 256, y, fixed, 0.5, size)], stream).instantiate()
    by_rebind = capture([("axpy", size // 256, y, inputs[0], 0.5, size)], stream).instantiate()

    def copying():
        stream.copy(fixed, inputs[0])
        by_copy.launch(stream)

    def moving():
        by_rebind.rebind(*inputs)
        inputs.reverse()
        by_rebind.launch(stream)

    found = interleave(
        {"copy it in": on_device(stream, copying), "`rebind`": on_device(stream, moving)}
    )
    heading("A new input of 64 MiB and one axpy on it, in µs", *found)
    row(*found.values())


def scaling():
    def shapes(count):
        cells, choose = rows(floats(count, 1)), random.Random(0)
        whole = floats(count + 64)

        def view():
            return whole[(start := choose.randrange(count)) : start + choose.randint(1, 64)]

        yield "16 chains", [(cells[i * 16 // count], cells[-1]) for i in range(count)]
        yield "all independent", [(cell, None) for cell in cells]
        yield "random overlapping views", [(view(), view()) for _ in range(count)]

    heading("The time of an analysis, in seconds", "", "nodes", "`parallelize`", "`find_races`")
    stream = cf.Stream()
    for count in 10_000, 100_000:
        for name, operands in shapes(count):
            graph, times = capture([("axpy", 1, y, x, 0.5, 0) for y, x in operands], stream), []
            for function in cf.parallelize, cf.find_races:
                began = time.perf_counter()
                result = function(graph)
                times.append(f"{time.perf_counter() - began:.2f}")
                graph = result if isinstance(result, cf.Graph) else None
            row(name, f"{count:,}", *times)


def profiling():
    stream = cf.Stream()
    heading("`profile`, in µs", "", "a plain replay", "its total", "added to each node")
    for name, size in ("256 small kernels", 1 << 12), ("256 large kernels", 1 << 22):
        graph = capture(chains(size), stream)
        sides = {
            "plain": on_device(stream, functools.partial(graph.instantiate().launch, stream)),
            "profiled": lambda graph=graph: cf.profile(graph, stream).total_us,
        }
        plain, profiled = interleave(sides, rounds=5).values()
        row(name, plain, profiled, f"{(profiled - plain) / 256:.1f}")


def run():
    gains()
    rebinding()
    profiling()
    scaling()
