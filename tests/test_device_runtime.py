"""Kernels that call the device-side runtime, in streams and in executable updates."""

import ast

import pytest

import cudaflow as cf
import kit
from cudaflow.kernels import function
from cudaflow.kernels.device_runtime import DeviceRuntimeUse, find_device_runtime_use
from cudaflow.runtime import rt
from kit import add, ints, read

ONE = {"grid": 1, "block": 1}
LAUNCH, UPDATES = "device-side graph launch", "device-side graph updates"
SOURCE = """
typedef unsigned long long Handle;
extern "C" __device__ int cudaGraphLaunch(Handle, Handle);
__device__ __noinline__ void fire_and_forget(Handle graph) { cudaGraphLaunch(graph, 2ull << 56); }
extern "C" __global__ void indirect(Handle graph) { fire_and_forget(graph); }
extern "C" __global__ void plain(int* x) { atomicAdd(x, 10); }
extern "C" __global__ void direct(Handle graph) { cudaGraphLaunch(graph, 2ull << 56); }
"""
UPDATE_SOURCE = """
extern "C" __device__ int cudaGraphKernelNodeSetEnabled(void*, bool);
extern "C" __global__ void enable(void* node) { cudaGraphKernelNodeSetEnabled(node, true); }
"""
PTX = b"""
.version 8.0
.extern .func (.param .b32 result) __cudaCDP2LaunchDeviceV2 (.param .b64 buffer);
.func(.param .b32 result)recurse() {
    call.uni (retval0), recurse, ();
    call (retval0), __cudaCDP2LaunchDeviceV2, (param0);
}
.visible .entry parent() { call.uni (retval0), recurse, (); }
.visible .entry plain() { ret; } // call cudaGraphLaunch
"""


@pytest.mark.parametrize("options", [[], ["-G"]])
def test_features_are_found_in_nvrtc_cubin_and_ptx(options):
    script = f"""
        from cudaflow.kernels import compiler
        from cudaflow.kernels.device_runtime import find_device_runtime_use
        try:
            compiler.nvrtc_version()
        except cf.CompileError:
            raise SystemExit
        images = []
        compiler.has_globals = images.append  # It receives the PTX.
        source = {SOURCE + UPDATE_SOURCE!r}
        images.append(compiler.compile_kernel(source, "plain", {options}, "sm_90").image)
        for image in images:
            names = "direct", "indirect", "plain", "enable"
            uses = [find_device_runtime_use(image, name) for name in names]
            print([[*use.kernel_features] for use in uses] + [sorted(uses[2].binary_features)])
    """
    if not (output := kit.python(script, **kit.NO_GPU)):
        pytest.skip("needs NVRTC")
    expected = [[LAUNCH], [LAUNCH], [], [UPDATES], [LAUNCH, UPDATES]]
    assert list(map(ast.literal_eval, output.splitlines())) == [expected, expected]


def test_dynamic_parallelism_is_found_through_recursive_calls():
    features = frozenset({"dynamic parallelism"})
    assert find_device_runtime_use(PTX, "parent") == DeviceRuntimeUse(features, features)
    assert find_device_runtime_use(PTX, "plain") == DeviceRuntimeUse(frozenset(), features)


@pytest.fixture
def launching_kernel(monkeypatch):
    """An `add` kernel that is reported to use device-side launch, which the simulator lacks."""
    use = DeviceRuntimeUse(frozenset({LAUNCH}), frozenset({LAUNCH}))
    with monkeypatch.context() as patch:
        patch.setattr(function, "find_device_runtime_use", lambda image, symbol: use)
        return cf.Kernel(kit.SOURCE, "add")


def test_device_runtime_kernel_has_separate_launcher(stream, launching_kernel, monkeypatch):
    x, executables, launch_graph = ints(0), [], rt.cudaGraphLaunch

    def record_launch(executable, stream_handle):
        executables.append(int(executable))
        return launch_graph(executable, stream_handle)

    with monkeypatch.context() as patch:
        patch.setattr(rt, "cudaGraphLaunch", record_launch)
        for amount in 1, 100:
            stream.launch(add(x, amount))
            stream.launch(launching_kernel, x, 10 * amount, **ONE)
    assert read(x) == 1111
    assert executables[0] != executables[1]
    assert executables[:2] == executables[2:]


def test_executable_update_cannot_add_a_feature(stream, graph, launching_kernel):
    x = ints(0)
    executable = kit.chain(x, 1).instantiate()
    node = graph.add_kernel(launching_kernel, x, 7, **ONE)
    with pytest.raises(cf.GraphUpdateError, match=f"add uses {LAUNCH} and kernel digit does not"):
        executable["1"].update(launching_kernel)
    with pytest.raises(cf.GraphUpdateError, match=LAUNCH) as caught:
        executable.update(graph)
    assert caught.value.node is node
    executable.launch(stream)
    assert read(x) == 1


def test_executable_update_can_remove_a_feature(stream, graph, launching_kernel):
    node = graph.add_kernel(launching_kernel, x := ints(1), 2, **ONE)
    executable = graph.instantiate()
    executable[node].update(kit.kernel("digit"))
    executable.launch(stream)
    assert read(x) == 12


@pytest.mark.gpu
def test_device_side_launch_is_independent_of_earlier_kernels(stream, graph):
    direct, indirect, plain = (cf.Kernel(SOURCE, name) for name in ("direct", "indirect", "plain"))
    graph.add_kernel(add(x := ints(0), 100))
    inner = graph.instantiate(device_launch=True, upload=stream)
    for launch in (
        add(x),
        plain.bind(x, **ONE),
        direct.bind(inner.handle, **ONE),
        indirect.bind(inner.handle, **ONE),
        add(x),
    ):
        stream.launch(launch)
        stream.synchronize()
    assert read(x) == 212


@pytest.mark.simulator
def test_simulator_rejects_device_side_launch_by_name():
    with pytest.raises(cf.NotSupportedError, match="`cudaGraphLaunch` in kernels"):
        cf.Kernel(SOURCE, "direct")
