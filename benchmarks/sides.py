"""The objects that each library's statements in calls.py work with."""

import ctypes

import cupy
import numpy as np
import torch
from cuda import core
from cuda.bindings import runtime as rt
from cuda.core.graph import GraphDefinition

import cudaflow as cf

SOURCE = """extern "C" __global__ void axpy(float* y, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""


def checked(result):
    assert not result[0], result[0]
    return result[-1]


def ours():
    stream, event, n = cf.Stream(), cf.Event(), 256
    x, y, axpy = cf.DeviceMemory(n, "f4"), cf.DeviceMemory(n, "f4"), cf.Kernel(SOURCE, "axpy")
    bound, other = (axpy.bind(y, x, a, n, grid=1, block=n) for a in (1.0, 2.0))
    node = cf.Graph().add_kernel(bound, label="axpy")
    step = node.graph.instantiate()
    args, wrapped = step[node].args, cf.Stream.wrap(torch.cuda.Stream())
    tx, ty = torch.zeros(n, device="cuda"), torch.zeros(n, device="cuda")
    pinned, lent = cf.PinnedMemory(n, "f4"), cf.Stream()
    second, flag, view = cf.Stream(), cf.DeviceMemory(1, "i4"), step[node]
    stream.record(event)

    def chain(size):
        graph, node = cf.Graph(), None
        for _ in range(size):
            node = graph.add_kernel(bound, after=node)
        return graph

    return locals() | {"cf": cf, "SOURCE": SOURCE, "host": np.zeros(n, "f4")}


def bindings():
    stream = checked(rt.cudaStreamCreateWithFlags(1))
    event = checked(rt.cudaEventCreateWithFlags(rt.cudaEventDisableTiming))
    x, y, axpy = (
        checked(rt.cudaMalloc(1024)),
        checked(rt.cudaMalloc(1024)),
        cf.Kernel(SOURCE, "axpy"),
    )
    values = ctypes.c_void_p(y), ctypes.c_void_p(x), ctypes.c_float(1), ctypes.c_int(256)
    pointers = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    params, kind = rt.cudaKernelNodeParams(), rt.cudaMemcpyKind.cudaMemcpyDefault
    params.func, params.kernelParams = axpy.handle, ctypes.addressof(pointers)
    params.gridDim.x = params.gridDim.y = params.gridDim.z = 1
    params.blockDim.x, params.blockDim.y, params.blockDim.z = 256, 1, 1
    graph = checked(rt.cudaGraphCreate(0))
    node = checked(rt.cudaGraphAddKernelNode(graph, [], 0, params))
    step, pinned = checked(rt.cudaGraphInstantiate(graph, 0)), checked(rt.cudaHostAlloc(1024, 0))
    mode = rt.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
    second = checked(rt.cudaStreamCreateWithFlags(1))
    rt.cudaEventRecord(event, stream)

    def chain(size):
        graph, before = checked(rt.cudaGraphCreate(0)), []
        for _ in range(size):
            before = [rt.cudaGraphAddKernelNode(graph, before, len(before), params)[1]]
        return graph

    def add(stream):
        _, _, _, graph, before, _, count = rt.cudaStreamGetCaptureInfo(stream)
        node = rt.cudaGraphAddKernelNode(graph, before, count, params)[1]
        rt.cudaStreamUpdateCaptureDependencies(stream, [node], None, 1, 1)

    return locals() | {name.removeprefix("cuda"): value for name, value in vars(rt).items()}


def cuda_core():
    device = core.Device()
    device.set_current()
    stream, event = device.create_stream(), device.create_event()
    x, y = (device.allocate(1024, stream=stream) for _ in range(2))
    options = core.ProgramOptions(arch=f"sm_{device.arch}")
    axpy = core.Program(SOURCE, "c++", options).compile("cubin").get_kernel("axpy")
    config, a, n = core.LaunchConfig(grid=1, block=256), np.float32(1), np.int32(256)
    definition = GraphDefinition()
    node = definition.launch(config, axpy, y, x, a, n)
    step, pinned = definition.instantiate(), core.LegacyPinnedMemoryResource().allocate(1024)
    view, args, allocate = step[node], (y, x, a, n), device.memory_resource.allocate
    second, half = device.create_stream(), np.float32(1.5).tobytes()
    stream.record(event)

    def chain(size):
        node = graph = GraphDefinition()
        for _ in range(size):
            node = node.launch(config, axpy, y, x, a, n)
        return graph

    return locals() | {"launch": core.launch, "core": core, "SOURCE": SOURCE}


def cupy_side():
    stream, event = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(disable_timing=True)
    x, y, axpy = cupy.zeros(256, "f4"), cupy.zeros(256, "f4"), cupy.RawKernel(SOURCE, "axpy")
    args, pinned = (y, x, np.float32(1), np.int32(256)), cupy.cuda.alloc_pinned_memory(1024)
    axpy((1,), (256,), args)
    stream.begin_capture()
    axpy((1,), (256,), args, stream=stream)
    step, to, of = stream.end_capture(), y.data, x.data
    stream.record(event)
    second, host = cupy.cuda.Stream(non_blocking=True), np.zeros(256, "f4")
    return locals() | {"alloc": cupy.cuda.alloc, "cupy": cupy}


def pytorch():
    stream, event, step = torch.cuda.Stream(), torch.cuda.Event(), torch.cuda.CUDAGraph()
    x, y = torch.zeros(256, device="cuda"), torch.zeros(256, device="cuda")
    pinned = torch.zeros(256).pin_memory()
    with torch.cuda.graph(step):
        y.add_(x)
    event.record(stream)
    second, host = torch.cuda.Stream(), np.zeros(256, "f4")
    return locals() | {"torch": torch}


SIDES = {
    "cudaflow": ours,
    "bindings": bindings,
    "cuda.core": cuda_core,
    "CuPy": cupy_side,
    "PyTorch": pytorch,
}
