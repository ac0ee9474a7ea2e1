"""The simulator is strict, so that a mistake shows without a GPU."""

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import rt
from kit import add, ints, read

pytestmark = pytest.mark.simulator


def test_work_waits_until_something_waits_for_it(stream):
    pinned = cf.PinnedMemory.from_numpy(np.zeros(1, "i4"))
    view = np.asarray(pinned)
    stream.launch(add(pinned))
    assert view[0] == 0
    stream.synchronize()
    assert view[0] == 1


def test_the_seed_picks_among_the_legal_orders():
    script = """
        x, graph = ints(0), cf.Graph()
        for d in 1, 2, 3, 4, 5:
            graph.add_kernel(digit(x, d))
        run(graph, cf.Stream())
        print(read(x))
    """
    default, first, again, second = (kit.python(script, CUDAFLOW_SIMULATE_SEED=s) for s in "0112")
    assert default == "54321"
    assert first == again != second


def test_ctrl_c_still_works_after_another_signal_has_raised():
    script = """
        import contextlib, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream, install = cf.Stream(), signal.signal

        def failing(number, handler):
            if handler is signal.default_int_handler:
                raise TimeoutError
            install(number, handler)

        signal.signal = failing
        stream.fill(cf.DeviceMemory(4, stream=stream), 0)
        with contextlib.suppress(TimeoutError):
            stream.synchronize()
        signal.signal = install
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert kit.python(script) == "False"


def test_fresh_memory_is_poisoned():
    assert np.isnan(cf.DeviceMemory(4, "f4").to_numpy()).all()


def test_using_freed_memory_is_a_fault():
    script = """
        stream, x = cf.Stream(), ints(0)
        launch = add(x._open().handle)  # The public `handle` would retain the memory.
        x.close()
        stream.launch(launch)
        try:
            stream.synchronize()
        except cf.FatalDeviceError as error:
            print(error.name)
    """
    assert kit.python(script) == "cudaErrorIllegalAddress"


def test_handles_are_reused(graph):
    handle = (node := graph.add_empty()).handle
    graph.remove(node)
    assert graph.add_empty().handle == handle


def test_static_shared_memory_and_barriers(stream):
    source = """__global__ void total(int* out) {
        __shared__ int part[32];
        part[threadIdx.x] = threadIdx.x;
        for (int half = 16; __syncthreads(), half; half /= 2)
            if (threadIdx.x < half) part[threadIdx.x] += part[threadIdx.x + half];
        if (!threadIdx.x) atomicAdd(out, part[0]);
    }"""
    stream.launch(cf.Kernel(source, "total"), out := ints(0), grid=2, block=32)
    assert read(out) == 2 * sum(range(32))


def test_what_it_does_not_model_is_refused_by_name():
    with pytest.raises(cf.NotSupportedError, match="cudaDeviceReset"):
        rt.cudaDeviceReset()
    with pytest.raises(cf.NotSupportedError, match="__shfl_sync"):
        cf.Kernel("__global__ void f(int* x) { *x = __shfl_sync(1, 1, 1); }", "f")


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(cf.CompileError, match=r"no-such-compiler.*Install g\+\+"):
        cf.Kernel("__global__ void never_built() {}", "never_built")


def test_clone_has_its_own_conditions(stream, graph):
    x = ints(0)
    graph.add_fill(x, 1)
    executable, clone = graph.instantiate(), graph.clone()
    with stream.capture(into=clone, after=clone.nodes), stream.if_(x) as body:
        body.fill(x, 2)
    kit.run(clone, stream)
    assert read(x) == 2
    kit.run(graph, stream)
    assert read(x) == 1
    executable.update(graph.clone())
