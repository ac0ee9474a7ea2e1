"""A graph retains what PyTorch's and CuPy's captured work uses, with no `capture.keep`."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import cudaflow as cf
import kit
from kit import ints, read
from ledger import ledger

pytestmark = pytest.mark.gpu


def capture_executable(stream, function, **options):
    with stream.capture(**options) as capture:
        result = function()
    return capture.graph.instantiate(), result


def warm_up_and_capture(stream, function):
    with stream.current():
        expected = function()
    return *capture_executable(stream, function), expected


def run_torch_script(script, **env):
    pytest.importorskip("torch")
    return kit.python("\n        import torch" + script, **env)


def test_dropped_arrays_are_retained(library, stream):
    source, scratch, out = (library.full(1 << 18, value) for value in (3, 0, 0))
    with stream.capture() as capture:
        scratch += source
        out[:] = scratch * 2
    executable = capture.graph.instantiate()
    del source, scratch, capture
    unrelated_arrays = [library.full(1 << 18, -1) for _ in range(8)]
    executable.launch(stream)
    assert out[-1:].tolist() == [6]
    assert all(int(array.max()) == -1 for array in unrelated_arrays)


def test_work_on_default_stream_is_rejected(library, stream):
    x, default_stream = library.full(1, 0), library.current_stream()
    with pytest.raises(cf.CaptureError, match="default stream"), stream.capture():
        x += 1
        with library.on(default_stream):
            x += 1


def test_other_tasks_work_is_not_captured(library, stream):
    async def capture_and_await():
        with stream.capture():
            stream.fill(x, 1)
            await asyncio.sleep(0)

    async def increment():
        x.__iadd__(1)

    async def main():
        await asyncio.gather(capture_and_await(), increment())

    x = library.full(1, 0)
    with pytest.raises(cf.CaptureError, match="another task's capture"):
        asyncio.run(main())


def test_current_blocks_of_tasks_can_end_out_of_order(library, stream, other):
    async def append_digits(own_stream, first, second):
        with own_stream.current():
            own_stream.delay(0.02)
            x[:] = x * 10 + first
            await asyncio.sleep(0)
            own_stream.delay(0.02)
            x[:] = x * 10 + second

    async def main():
        await asyncio.gather(append_digits(stream, 1, 3), append_digits(other, 2, 4))

    x, previous_stream = library.full(1, 0), library.current_stream()
    asyncio.run(main())
    assert library.current_stream() == previous_stream
    assert x.tolist() == [1234]


@pytest.mark.parametrize("in_thread", [False, True])
def test_current_joins_the_frameworks_to_any_capture(library, stream, in_thread):
    def compute():
        with stream.current():
            out[:] = sources.pop() + 1

    sources, out = [library.full(256, 3)], library.full(256, 0)
    with stream.capture(frameworks=in_thread) as capture:
        kit.in_thread(compute) if in_thread else compute()
    unrelated_arrays = [library.full(256, -1) for _ in range(8)]
    with stream.current():
        unrelated_arrays += [library.full(256, -1) for _ in range(8)]
    kit.run(capture.graph, stream)
    assert out[:1].tolist() == [4]
    assert all(int(array.max()) == -1 for array in unrelated_arrays)


class TestPyTorch:
    def test_storage_is_released_with_the_graph(self, torch, stream):
        x = torch.zeros(4, device="cuda")
        executable, _ = capture_executable(stream, lambda: x.add_(1) is None)
        storage = weakref.ref(x.untyped_storage())
        x.data = x.data.half()
        executable.launch(stream)
        assert torch.empty(0, device="cuda").set_(storage()).tolist() == [1] * 4
        executable.close()
        assert kit.eventually(lambda: storage() is None)

    @pytest.mark.parametrize("nbytes", [0, 1 << 20])
    def test_resized_storage_rejects_the_launch(self, torch, stream, nbytes):
        x = torch.zeros(4, device="cuda")
        executable, _ = capture_executable(stream, lambda: x + 1)
        x.untyped_storage().resize_(nbytes)
        with pytest.raises(cf.ClosedError, match="resized"):
            executable.launch(stream)

    def test_storage_can_be_allocated_and_freed_inside_the_capture(self, torch, stream):
        def compute():
            storage.resize_(1024)
            result = x.fill_(2).sum()
            storage.resize_(0)
            return result

        x = torch.zeros(256, device="cuda")
        (storage := x.untyped_storage()).resize_(0)
        executable, result = capture_executable(stream, compute)
        executable.launch(stream)
        assert result.item() == 512

    @pytest.mark.parametrize("is_replayed", [False, True])
    def test_queued_work_outlasts_a_resize(self, torch, stream, is_replayed):
        side_stream, out = torch.cuda.Stream(), torch.zeros(1 << 20, device="cuda")
        with torch.cuda.stream(side_stream):
            x = torch.ones(1 << 20, device="cuda")
        side_stream.synchronize()
        executable, _ = capture_executable(stream, lambda: out.copy_(x))
        executable.upload(stream)
        stream.delay(0.1)
        executable.launch(stream) if is_replayed else stream.copy(out, x)
        x.untyped_storage().resize_(0)
        with torch.cuda.stream(side_stream):
            torch.full((1 << 20,), 7.0, device="cuda")
        assert out.sum().item() == 1 << 20

    def test_temporaries_are_reused_within_the_graph(self, torch, stream):
        def compute(y):
            for _ in range(32):
                y = y + 1
            return y

        x = torch.zeros(4 << 20, device="cuda")
        reserved_bytes = torch.cuda.memory_reserved()
        executable, result = capture_executable(stream, lambda: compute(x))
        executable.launch(stream)
        assert result[0].item() == 32
        assert torch.cuda.memory_reserved() - reserved_bytes <= 4 * x.nbytes

    def test_pinned_tensors_are_retained(self, torch, stream):
        x, out = torch.full((256,), 7.0, device="cuda"), torch.zeros(256, device="cuda")
        pinned = [torch.full((256,), 2.0).pin_memory()]
        torch.ones(256).pin_memory().cuda(non_blocking=True)  # It leaves an event to query.
        torch.cuda.synchronize()
        with stream.capture() as capture:
            out.copy_(x.to("cpu", non_blocking=True), non_blocking=True)
            out += pinned.pop().cuda(non_blocking=True)
        unrelated_tensors = [torch.zeros(256, pin_memory=True) for _ in range(8)]
        kit.run(capture.graph, stream)
        assert out.tolist() == [9] * 256
        assert not any(tensor.any() for tensor in unrelated_tensors)
        # Its pinned tensors are freed inside the next capture on the same stream.
        with stream.capture("relaxed") as second:
            capture.graph.close()
            ledger.settled()
            result = x.to("cpu", non_blocking=True)
        kit.run(second.graph, stream)
        assert result.tolist() == [7] * 256

    def test_autocast_casts_follow_the_weights(self, torch, stream):
        model, x = torch.nn.Linear(32, 32).cuda(), torch.randn(4, 32, device="cuda")
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            executable, result, expected = warm_up_and_capture(stream, lambda: model(x))
            assert torch.equal(model(x), expected)  # Before the captured casts have been computed.
        with torch.no_grad():
            model.weight.mul_(2), model.bias.mul_(2)
        executable.launch(stream)
        assert torch.equal(result, 2 * expected)

    @pytest.mark.parametrize("kind", ["mm", "addmm", "custom", "backward"])
    def test_cublas_workspace_is_retained(self, torch, stream, kind):
        @torch.library.custom_op(f"cudaflow_tests::product_{kind}", mutates_args=())
        def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return a @ b

        def differentiate():
            weight = torch.zeros(64, 64, device="cuda", requires_grad=True)
            return torch.autograd.grad(b @ weight, weight, a.T)[0]

        a, b = torch.randn(64, 65536, device="cuda"), torch.randn(65536, 64, device="cuda")
        functions = {
            "mm": lambda: a @ b,
            "addmm": lambda: torch.addmm(b[0], a, b),
            "custom": lambda: multiply(a, b),
            "backward": differentiate,
        }
        executable, result, expected = warm_up_and_capture(stream, functions[kind])
        torch._C._cuda_clearCublasWorkspaces()
        with stream.current():
            unrelated_tensors = [torch.zeros(8 << 20, device="cuda") for _ in range(3)]
        torch.cuda.empty_cache()
        executable.launch(stream)
        assert torch.equal(result, expected)
        assert not any(tensor.any() for tensor in unrelated_tensors)

    def test_graphs_of_one_stream_run_concurrently_with_their_own_workspaces(self, torch, stream):
        graphs, results, expected = [], [], []
        for _ in range(4):
            a, b = torch.randn(64, 65536, device="cuda"), torch.randn(65536, 64, device="cuda")
            expected.append(a @ b)
            with stream.capture() as capture:
                results.append(a @ b)
            graphs.append(capture.graph)
        parent = cf.Graph()
        for graph in graphs:
            parent.add_child(graph)
        executable = parent.instantiate()
        for _ in range(20):
            executable.launch(stream)
            assert all(map(torch.equal, results, expected))

    def test_matrix_products_keep_their_order_in_branches_and_bodies(self, torch, stream):
        x, y, doubling = (torch.eye(8, device="cuda") * scale for scale in (1, 1, 2))
        count = torch.full((1,), 3, device="cuda")
        x @ doubling
        with stream.capture() as capture:
            x.copy_(x @ doubling)
            with stream.fork(1) as (branch,), branch.current():
                y.copy_((x + 1) @ doubling)
            with stream.while_(count):
                x.copy_(x @ doubling)
                count -= 1
            x.copy_(x @ y)
        kit.run(capture.graph, stream)
        assert (x[0, 0].item(), x[0, 1].item()) == (96, 32)

    @pytest.mark.parametrize("eviction", ["clear", "max_size"])
    def test_fft_plans_are_retained_and_then_evicted(self, torch, stream, eviction):
        cache, x = torch.backends.cuda.cufft_plan_cache, torch.randn(8, 1024, device="cuda")
        executable, result, expected = warm_up_and_capture(stream, lambda: torch.fft.rfft(x))
        max_size = cache.max_size
        cache.clear() if eviction == "clear" else setattr(cache, "max_size", 0)
        torch.fft.rfft(torch.randn(8, 7001, device="cuda"))
        executable.launch(stream)
        assert torch.equal(result, expected)
        executable.close()
        assert kit.eventually(lambda: cache.size == 0)
        cache.max_size = max_size

    @pytest.mark.parametrize("grad_mode", ["no_grad", "inference_mode"])
    def test_cudnn_dropout_state_is_retained(self, torch, stream, grad_mode):
        model = torch.nn.LSTM(32, 32, 2, dropout=0.5).cuda()
        x = torch.randn(6, 4, 32, device="cuda")
        with getattr(torch, grad_mode)():
            torch.manual_seed(0)
            executable, result, _ = warm_up_and_capture(stream, lambda: model(x)[0])
            torch.manual_seed(1)
            model(x)
        torch.cuda.empty_cache()
        with stream.current():
            unrelated = [torch.ones(1 << n, device="cuda") for n in range(16, 23) for _ in range(4)]
        executable.launch(stream)
        assert result.isfinite().all()
        assert all((tensor == 1).all() for tensor in unrelated)

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_operands_of_compiled_code_are_retained(self, torch, stream):
        function = torch.compile(lambda x, y: (x * 2 + y).relu())
        operands = [torch.full((1 << 18,), value, device="cuda") for value in (1.0, 3.0)]
        executable, result, _ = warm_up_and_capture(stream, lambda: function(*operands))
        operands.clear()
        unrelated_tensors = [torch.zeros(1 << 18, device="cuda") for _ in range(8)]
        executable.launch(stream)
        assert (result.min().item(), len(unrelated_tensors)) == (5, 8)

    def test_export_outlasts_a_recorded_stream(self, torch):
        side_stream = torch.cuda.Stream()
        x = torch.from_dlpack(cf.DeviceMemory.from_numpy(np.ones(1 << 20, "i4")))
        address = x.data_ptr()
        with kit.held(cf.Stream.wrap(side_stream)):
            x.record_stream(side_stream)
            del x
            torch.cuda.current_stream().synchronize()
            cf.ownership.release.try_drain(bool, lambda _: False)
            assert ledger.holds(address)
        assert kit.eventually(lambda: not ledger.holds(address))

    def test_old_graphs_are_collected_inside_a_capture(self, torch, stream):
        x, cycle = torch.zeros(4, device="cuda"), [torch.cuda.CUDAGraph()]
        with torch.cuda.graph(cycle[0]):
            x.add_(1)
        cycle.append(cycle)
        with stream.capture() as capture:
            del cycle
            gc.collect()
            x.add_(2)
        kit.run(capture.graph, stream)
        assert x.tolist() == [2] * 4

    def test_capture_of_our_own_work_leaves_pytorch_unprepared(self, torch, monkeypatch):
        monkeypatch.setattr("cudaflow.interop.pytorch.pools.NEEDS_EMPTY_CAPTURE", True)
        monkeypatch.setattr("cudaflow.stream.framework_capture.used_streams", set())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
        monkeypatch.setattr(torch._C, "_cuda_beginAllocateCurrentStreamToPool", None)
        stream, x = cf.Stream(), ints(0)
        executable, _ = capture_executable(stream, lambda: stream.fill(x, 3))
        assert not executable._open().guarded
        executable.launch(stream)
        assert read(x) == 3


@pytest.mark.parametrize("has_empty_capture", [False, True])
def test_pytorch_allocator_defers_events_during_a_capture(has_empty_capture):
    """With `has_empty_capture`, only the mechanism for PyTorch 2.13 tells it of the capture."""
    script = f"""
        import contextlib
        from cudaflow.interop.pytorch import pools
        if {has_empty_capture}:
            pools.NEEDS_EMPTY_CAPTURE = True
            pools.PrivatePools.route = lambda *_: contextlib.nullcontext()
        stream, side_stream, x = cf.Stream(), torch.cuda.Stream(), torch.ones(8, device="cuda")
        torch.ones(8, device="cuda").record_stream(side_stream)
        used = torch.ones(8, device="cuda")
        with stream.current():
            used.record_stream(torch.cuda.current_stream())
        with stream.capture() as capture:
            del used
            y = x + 1
        run(capture.graph, stream)
        print(y.sum().item(), torch.rand(8, device="cuda").numel())
    """
    assert run_torch_script(script) == "16.0 8"


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_pytorch_allocator_settings_are_accepted(setting):
    script = """
        import os
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # PyTorch warns on freeing a graph's result.
        stream, out = cf.Stream(), ints(0)
        x = torch.zeros(1, dtype=torch.int32, device="cuda")
        stream.launch(add(x, 2))
        with stream.capture() as own:
            stream.launch(add(x))
            stream.copy(out, x, label="copy")
        executable = own.graph.instantiate()
        executable.launch(stream)
        print(read(out))
        executable["copy"].update(src=x * 2)
        executable.launch(stream)
        print(read(out))
        with stream.capture() as capture:
            y = (x + 1) * 2
            x += 1
        run(capture.graph, stream, times=2)
        capture.graph.close()
        cf.ownership.drain()
        print(y.item())
        del y
        with stream.capture() as never_launched:
            y = x + 1
        del y, never_launched
        cf.ownership.drain()
        print((x + 1).item())
    """
    assert run_torch_script(script, PYTORCH_CUDA_ALLOC_CONF=setting).split() == [
        "3",
        "6",
        "12",
        "7",
    ]


def test_collecting_pinned_tensors_in_a_callback_does_not_abort():
    script = """
        import gc
        stream, batches = cf.Stream(), []
        for _ in range(20):
            cycle = [torch.ones(1024).pin_memory()]
            cycle.append(cycle)
            batches.append(torch.ones(1024).pin_memory())
            total = cycle[0].cuda(non_blocking=True) + batches[0].cuda(non_blocking=True)
            del cycle
            stream.call(lambda: (batches.clear(), gc.collect(0)))
            stream.synchronize()
        print(total.sum().item())
    """
    assert run_torch_script(script) == "2048.0"


@pytest.mark.parametrize("is_initialized", [True, False])
def test_calls_that_hold_the_gil_do_not_deadlock_with_a_callback(is_initialized):
    script = f"""
        import faulthandler
        stream, x, calls = cf.Stream(), ints(0), []
        stream.delay(0), stream.fill(x, 1)
        if {is_initialized}:
            torch.cuda.init()

        def enqueue_callback():
            faulthandler.dump_traceback_later(30, exit=True)
            stream.delay(0.5)
            stream.call(lambda: calls.append(True))
            stream.fill(x, 1)

        enqueue_callback()
        torch.cuda.Stream(), torch.Stream("cuda", priority=-1)
        torch.empty(1 << 24, device="cuda")
        enqueue_callback()
        torch.accelerator.empty_cache()
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            torch.empty(1 << 24, device="cuda")
        enqueue_callback()
        del pool
        stream.synchronize()
        print(len(calls))
    """
    assert run_torch_script(script) == "3"


class TestCuPy:
    @pytest.fixture
    def cupy(self):
        return pytest.importorskip("cupy")

    @pytest.mark.parametrize("function", ["fft", "fft2"])
    def test_fft_plans_are_retained(self, cupy, stream, function):
        x, transform = cupy.arange(4096, dtype="c16").reshape(4, 1024), getattr(cupy.fft, function)
        executable, result, expected = warm_up_and_capture(stream, lambda: transform(x))
        cupy.fft.config.get_plan_cache().clear()
        cupy.fft.fft(cupy.ones(7001, "c16"))
        executable.launch(stream)
        assert cupy.allclose(result, expected)

    def test_array_from_dlpack_is_an_operand(self, cupy, stream):
        array = cupy.from_dlpack(cf.DeviceMemory((4, 8), "f4"))
        stream.fill(array[:1], 1)
        stream.fill(array[1:], 2)
        assert float(array.sum()) == 56
