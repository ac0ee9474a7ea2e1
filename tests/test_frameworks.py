"""The real PyTorch and CuPy, on a GPU."""

import gc
import importlib.util
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaflow as cf
import kit
from frameworks import CuPy, Torch, warmed
from kit import add, digit, ints, read
from ledger import ledger

pytestmark = pytest.mark.gpu
SLOW = 0.03


def slow_down(library):
    cf.Stream.wrap(library.current_stream()).delay(SLOW)


def append(x, d):
    x[:] = x * 10 + d


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("replayed", [False, True])
def test_work_is_ordered_with_the_current_stream(library, stream, graph, replayed, on_side_stream):
    with library.on(library.new_stream() if on_side_stream else library.current_stream()):
        x = library.full(1, 0)
        graph.add_kernel(digit(x, 2))
        step = graph.instantiate(upload=stream)
        for first_is_slow in True, False:
            x *= 0
            slow_down(library) if first_is_slow else stream.delay(SLOW)
            append(x, 1)
            step.launch(stream) if replayed else stream.launch(digit(x, 2))
            append(x, 3)
            assert x.tolist() == [123]


def test_an_array_is_not_reused_under_queued_work(library, stream):
    out, x = ints(0), library.full(1, 7)
    with stream.current(ordered=False):
        cf.Stream.legacy().synchronize()
        stream.delay(SLOW)
        stream.copy(out, x)
    del x
    overwriting = [library.full(1, -1) for _ in range(10)]
    assert (read(out), len(overwriting)) == (7, 10)


def test_the_host_waits_only_while_queued_work_alone_holds_too_much(library, stream, monkeypatch):
    monkeypatch.setattr("cudaflow.ownership.release.BORROWED_LIMIT", 4 << 20)
    live = [library.full(1 << 18, 0) for _ in range(12)]
    stream.fill(live[0], 0)
    with kit.held(stream):
        for array in live:
            stream.fill(array, 0)
    stream.delay(0.2)
    end = stream.record()
    with stream.current(ordered=False):
        for _ in range(12):
            stream.fill(library.full(1 << 18, 0), 0)
    assert end.done


def test_current_lends_the_stream_and_orders_its_ends(library, stream):
    before, x = library.current_stream(), library.full(1, 0)
    slow_down(library)
    append(x, 1)
    with stream.current():
        assert cf.Stream.wrap(library.current_stream()).id == stream.id
        append(x, 2)
        stream.delay(SLOW)
        stream.launch(digit(x, 3))
    assert library.current_stream() == before
    append(x, 4)
    assert x.tolist() == [1234]


@pytest.mark.parametrize("how", ["from_dlpack", "from_interface"])
@pytest.mark.parametrize("kind", [cf.DeviceMemory, cf.ManagedMemory])
def test_exported_memory_is_shared_ordered_and_kept(library, stream, how, kind):
    memory = kind.from_numpy(np.zeros(1, "i4"))
    step = kit.chain(memory, 3).instantiate(upload=stream)
    stream.delay(SLOW)
    stream.launch(digit(memory, 1))
    array, address = getattr(library, how)(memory), memory.handle
    slow_down(library)
    append(array, 2)
    step.launch(stream)
    slow_down(library)
    append(array, 4)
    assert read(memory) == 1234
    del memory, step
    ledger.settled()
    slow_down(library)
    result = array + 1
    del array
    assert ledger.holds(address)
    assert result.tolist() == [1235]


def test_one_capture_takes_both_libraries_and_holds_their_temporaries(stream):
    torch, cupy = warmed(Torch()), warmed(CuPy())
    size = 1 << 18
    x, y = torch.full(size, 0), cupy.full(size, 0)
    with stream.capture() as capture:
        temporary = x * 10 + 1
        stream.launch(digit(temporary, 2))
        stream.copy(y, temporary)
        append(y, 3)
        stream.copy(x, y)
    step = capture.graph.instantiate()
    del temporary, capture
    gc.collect()
    torch.module.cuda.empty_cache()
    with stream.current():
        bystanders = [library.full(size, -1) for library in (torch, cupy) for _ in range(8)]
    assert x[:1].tolist() == [0]
    for _ in range(2):
        step.launch(stream)
    assert (x[:1].tolist(), x[-1:].tolist()) == ([123123], [1313])
    assert all(array.tolist() == [-1] * size for array in bystanders)


def test_a_replay_of_the_librarys_own_kernels_is_ordered_with_it(library, stream):
    x = library.full(1, 0)
    with stream.capture() as capture:
        stream.delay(SLOW)
        append(x, 2)
    step = capture.graph.instantiate(upload=stream)
    slow_down(library)
    slow_down(library)
    append(x, 1)
    step.launch(stream)
    append(x, 3)
    assert x.tolist() == [123]


def test_bodies_take_the_librarys_work_even_on_a_branch(library, stream):
    x, left = library.full(1, 0), library.full(1, 3)
    with stream.capture() as capture, stream.fork(1) as (branch,), branch.while_(left) as loop:
        left -= 1
        with loop.if_(left):
            append(x, 1)
        with loop.else_():
            append(x, 2)
    assert x.tolist() == [0]
    capture.graph.instantiate().launch(stream)
    assert x.tolist() == [112]


def test_branches_stay_parallel_unless_the_librarys_work_comes_between(library, stream):
    x, y, z = (library.full(1, 0) for _ in range(3))
    with stream.capture() as capture, stream.fork(3) as (a, b, c):
        a.launch(digit(x, 1), label="a")
        b.launch(digit(y, 1), label="b")
        with c.current():
            z += 1
        a.launch(digit(x, 2), label="c")
        x *= 10
        b.launch(add(x, 3), label="d")
    graph = capture.graph
    assert (len(graph.roots), graph["c"].dependencies) == (3, (graph["a"],))
    graph.instantiate().launch(stream)
    assert (x.tolist(), y.tolist(), z.tolist()) == ([123], [1], [1])


def test_frameworks_false_leaves_the_library_alone(library, stream):
    x = library.full(1, 0)
    with pytest.warns(cf.EmptyCaptureWarning), stream.capture(frameworks=False):
        x += 1
    assert x.tolist() == [1]


def test_a_failed_capture_gives_the_library_its_stream_back(library, stream):
    before, x = library.current_stream(), library.full(1, 1)
    with pytest.raises(Exception, match=r"(?i)captur"), stream.capture():
        (x + 1).tolist()
    assert library.current_stream() == before
    assert (x + 2).tolist() == [3]


def test_a_thread_that_leaves_anothers_capture_keeps_its_stream(library, stream):
    with ThreadPoolExecutor(1) as owner, library.on(own := library.new_stream()):
        capture = owner.submit(stream.capture().__enter__).result()
        with pytest.raises(cf.CaptureError):
            capture.__exit__(None, None, None)
        assert library.current_stream() == own
    stream.fill(x := library.full(1, 0), 3)
    assert x.tolist() == [3]


def test_an_export_in_a_capture_is_held_by_the_graph(library, stream):
    out = library.full(1, 0)
    with ints(4) as memory, stream.capture() as capture:
        out += library.from_dlpack(memory)
    ledger.settled()
    bystander = ints(-1)
    capture.graph.instantiate().launch(stream)
    assert (out.tolist(), read(bystander)) == ([4], -1)


def test_our_work_in_the_librarys_capture(library, other):
    def work():
        stream = cf.Stream.wrap(library.current_stream())
        append(x, 1)
        with cf.DeviceMemory(1, "i4") as scratch, stream.fork(1) as (branch,):
            branch.copy(scratch, x)
            branch.launch(digit(scratch, 2))
            branch.copy(x, scratch)
            branch.copy(out, scratch)
            addresses.append(scratch.handle)
        with pytest.raises(cf.CaptureError, match=r"Stream\.wrap"):
            other.fill(x, 0)
        garbage.clear()
        gc.collect()
        append(x, 3)

    x, out, addresses = library.full(1, 0), ints(0), []
    garbage = [ints(0), cf.PinnedMemory(1), kit.chain(out, 1).instantiate()]
    replay = library.capture(work)
    ledger.settled()
    assert ledger.holds(addresses[0])
    replay()
    slow_down(library)
    replay()
    assert (read(out), x.tolist()) == (12312, [123123])
    del replay
    assert kit.eventually(lambda: not ledger.holds(addresses[0]))


def test_bad_arrays(library, stream):
    x = library.full(4, 0)
    with pytest.raises(ValueError, match="not C-contiguous"):
        stream.fill(x[::2], 1)
    with pytest.raises(TypeError, match=r"Argument 1 .*\(int\)"):
        add(x, x[0])
    stream.fill(x[:0], 1)
    stream.fill(x[1:3], 1)
    assert x.tolist() == [0, 1, 1, 0]


class TestPyTorch:
    def test_bfloat16_parameters_and_host_tensors(self, torch, stream):
        weight = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16, device="cuda"))
        memory, pinned = (
            cf.DeviceMemory(4, "bfloat16"),
            torch.zeros(1, dtype=torch.int32).pin_memory(),
        )
        stream.fill(weight, 1.5)
        stream.copy(memory, weight)
        stream.copy(host := torch.zeros(4, dtype=torch.bfloat16), memory)
        stream.launch(add(pinned))
        stream.synchronize()
        assert torch.from_dlpack(memory).tolist() == host.tolist() == [1.5] * 4
        assert pinned.item() == 1

    def test_a_graph_holds_the_storage_and_notices_a_resize(self, torch, stream, graph):
        x, out = torch.full((1,), 5, dtype=torch.int32, device="cuda"), ints(0)
        graph.add_copy(out, x)
        step, storage = graph.instantiate(), weakref.ref(x.untyped_storage())
        x.data = torch.zeros_like(x)
        torch.full_like(x, -1)
        step.launch(stream)
        assert read(out) == 5
        storage().resize_(0)
        with pytest.raises(cf.ClosedError, match="resized"):
            step.launch(stream)

    def test_a_captured_backward_pass_keeps_its_temporaries(self, torch, stream):
        def step():
            weight.grad = None
            (weight @ x).tanh().square().sum().backward()

        x = torch.randn(256, 256, device="cuda") / 16
        with stream.current():
            weight = torch.randn(256, 256, device="cuda", requires_grad=True)
            step()
            expected = weight.grad.clone()
        with stream.capture() as capture:
            step()
        with stream.current():
            bystanders = [torch.ones_like(x) for _ in range(20)]
        capture.graph.instantiate().launch(stream)
        assert torch.equal(weight.grad, expected)
        assert all(bool((tensor == 1).all()) for tensor in bystanders)

    def test_backward_after_the_stream_has_been_closed(self, torch):
        weight = torch.ones(4, device="cuda", requires_grad=True)
        with cf.Stream() as stream, stream.current():
            loss = weight.square().sum()
        ledger.settled()
        loss.backward()
        assert weight.grad.tolist() == [2] * 4

    def test_pools_do_not_pile_up(self, torch, stream):
        x = torch.zeros(16 << 20, device="cuda")
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for _ in range(30):
            with stream.capture() as capture:
                x.copy_(x + 1)
            kit.run(capture.graph, stream)
            capture.graph.close()
            ledger.settled()
        assert x[0].item() == 30
        assert torch.cuda.memory_reserved() - before < 512 << 20

    def test_random_numbers_are_refused_since_they_would_repeat(self, torch, stream):
        with pytest.raises(RuntimeError, match=r"(?i)captur"), stream.capture():
            torch.rand(4, device="cuda")
        assert torch.rand(4, device="cuda").max() < 1

    def test_another_thread_works_with_it_during_a_capture(self, torch, stream):
        x = torch.zeros(1, device="cuda")
        with stream.capture() as capture:
            x.copy_(x + 1)
            assert kit.in_thread(lambda: torch.ones(1 << 25, device="cuda").sum().item()) == 1 << 25
        kit.run(capture.graph, stream)
        assert x.item() == 1

    def test_a_node_that_only_the_driver_api_has_is_opaque(self, torch, stream):
        flag, x = torch.zeros(1, dtype=torch.uint32, device="cuda"), ints(0)
        with stream.capture() as capture:
            stream.launch(digit(x, 1))
            torch._C._distributed_c10d._SymmetricMemory.stream_write_value32(flag, 0, 7)
            stream.launch(digit(x, 2))
        kinds = [cf.KernelNode, cf.OpaqueNode, cf.KernelNode]
        assert list(map(type, capture.graph)) == kinds
        kit.run(cf.parallelize(capture.graph), stream)
        assert (read(x), flag.item()) == (12, 7)

    def test_a_wrapped_graphs_replay_is_ordered(self, torch, stream):
        x, theirs = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(theirs):
            x += 1
        stream.delay(SLOW)
        cf.Graph.wrap(theirs).instantiate().launch(stream)
        assert x.item() == 1


def test_jax_through_dlpack_alone():
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    script = """
        import jax.numpy as jnp
        out, stream = ints(0, 0), cf.Stream()
        stream.copy(out, jnp.arange(2, dtype="int32") + 4)
        print(read(out), jnp.from_dlpack(out).tolist())
    """
    quiet = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_CPP_MIN_LOG_LEVEL": "3"}
    assert kit.python(script, **quiet) == "[4, 5] [4, 5]"
