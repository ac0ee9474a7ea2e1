import gc
import threading

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.resources import lanes
from cudaflow.runtime import call, rt
from kit import add, digit, ints, labels, links, read, run
from ledger import ledger

each_mode = pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])


class Oops(Exception):
    pass


def check_usable(stream):
    assert stream.capture_info == cf.CaptureInfo("none")
    stream.launch(add(x := ints(1)))
    with stream.capture() as capture:
        stream.launch(add(x))
    run(capture.graph, stream)
    assert read(x) == 3


@pytest.mark.parametrize("hand_out", [lanes.publish, lanes.lend])
def test_a_handle_given_out_in_a_capture_continues_the_chain(stream, hand_out):
    x = ints(7)
    with stream.capture(frameworks=False) as capture:
        stream.launch(digit(x, 1), label="a")
        stream.launch(digit(x, 2), label="b")
        handle = hand_out(stream._open())
        for d in 3, 4:
            call("fill", "", rt.cudaMemsetAsync, x.handle, 0, 4, handle)
            stream.launch(digit(x, d))
    nodes = capture.graph.nodes
    assert [node.dependencies for node in nodes[1:]] == [(node,) for node in nodes[:-1]]
    run(capture.graph, stream)
    assert read(x) == 4


def invalidate(stream):
    """What careless code of another library does."""
    assert rt.cudaStreamSynchronize(stream.handle)[0]


@each_mode
def test_work_is_recorded_and_not_run(stream, mode):
    x, out = ints(0), np.zeros(1, "i4")
    with stream.capture(mode) as capture:
        assert stream.capture_info.status == "active"
        assert "capturing" in repr(stream)
        stream.launch(digit(x, 1), label="a")
        stream.launch(digit(x, 2), label="b")
        stream.copy(out, x, label="c")
    assert (read(x), links(capture.graph)) == (0, {"ab", "bc"})
    run(capture.graph, stream, times=2)
    assert out.item() == 1212


def test_a_numpy_source_is_read_at_each_replay(stream):
    source, x = np.zeros(1, "i4"), ints(0)
    with stream.capture() as capture:
        stream.copy(x, source)
    for value in 1, 2:
        source[0] = value
        run(capture.graph, stream)
        assert read(x) == value


def test_forks_make_branches(stream):
    x = ints(0, 0, 0)
    a, b, c = x[:1], x[1:2], x[2:]
    with stream.capture() as capture:
        stream.fill(x, 1, label="s")
        with stream.fork(3) as (left, right, _idle):
            left.launch(add(a, 0), label="z")
            left.launch(digit(a, 2), label="a")
            with right.fork(2) as (upper, lower):
                upper.launch(digit(b, 3), label="b")
                lower.launch(digit(c, 4), label="c")
        stream.copy(out := ints(0, 0, 0), x, label="e")
    assert links(capture.graph) == {"sz", "za", "sb", "sc", "ae", "be", "ce"}
    run(capture.graph, stream)
    assert read(out) == [12, 13, 14]


def test_events_make_edges_and_bring_a_stream_in(stream, other):
    x = ints(0)
    with stream.capture() as capture:
        stream.launch(digit(x, 1), label="a")
        other.wait(edge := stream.record())
        assert other.capture_info.id == stream.capture_info.id
        other.launch(digit(x, 2), label="b")
        stream.wait(other)
        stream.launch(digit(x, 3), label="c")
    assert links(capture.graph) == {"ab", "bc", "ac"}
    run(capture.graph, stream)
    assert read(x) == 123
    with pytest.raises(cf.CaptureError, match="external=True"):
        edge.synchronize()
    edge.record(stream).synchronize()
    check_usable(other)


def test_external_events_make_nodes(stream, other):
    x, ready, finished = ints(0), cf.Event(), cf.Event()
    with stream.capture() as capture:
        stream.wait(ready, external=True)
        stream.launch(digit(x, 2))
        stream.record(finished, external=True)
    assert [node.kind for node in capture.graph] == ["wait", "kernel", "record"]
    step = capture.graph.instantiate(upload=stream)
    with kit.held(other):
        other.launch(digit(x, 1))
        other.record(ready)
        step.launch(stream)
        assert not finished.done
    finished.synchronize()
    assert read(x) == 12


def test_a_captured_timer_times_each_replay(stream):
    with stream.capture() as capture, stream.timer() as timer:
        stream.delay(0.002, label="delay")
    step = capture.graph.instantiate()
    for seconds in 0.002, 0.02:
        step["delay"].args[0] = round(seconds * 1e9)
        step.launch(stream)
        assert timer.elapsed_ms() >= seconds * 990


def test_a_captured_callback_runs_at_each_replay(stream):
    calls = []
    with stream.capture() as capture:
        stream.call(lambda: calls.append(1))
    run(capture.graph, stream, times=100)
    assert len(calls) == 100


def test_an_empty_capture_warns(stream, other):
    with pytest.warns(cf.EmptyCaptureWarning, match="another stream"), stream.capture() as capture:
        other.fill(ints(0), 1)
    assert capture.graph.nodes == ()


@each_mode
def test_calls_that_would_invalidate_it_are_refused_first(stream, other, mode):
    x, managed, outside = ints(0), cf.ManagedMemory(1), other.record()
    executable = cf.Graph().instantiate()
    with stream.capture(mode) as capture:
        stream.launch(add(x))
        mistakes = [
            stream.synchronize,
            lambda: stream.done,
            lambda: stream.record().done,
            lambda: stream.wait(outside),
            lambda: stream.wait(other),
            lambda: executable.launch(stream),
            lambda: executable.upload(stream),
            lambda: managed.prefetch(0, stream),
            stream.capture().__enter__,
            other.capture(into=capture.graph).__enter__,
            capture.graph.instantiate,
            capture.graph.clone,
            lambda: capture.graph.remove(capture.graph.nodes[0]),
        ]
        if mode != "relaxed":
            mistakes += [x.to_numpy, other.synchronize, outside.synchronize]
        for mistake in mistakes:
            with pytest.raises(cf.CaptureError) as caught:
                mistake()
            assert not isinstance(caught.value, cf.CudaError)
    run(capture.graph, stream)
    assert read(x) == 1


def everything_else():
    stream, x = cf.Stream(), ints(0)
    stream.launch(cf.Kernel(kit.SOURCE, "add"), x, 1, grid=1, block=1)
    stream.fill(cf.DeviceMemory(4, "i4", stream=stream), 3)
    kit.chain(x, 1).instantiate().launch(stream)
    cf.PinnedMemory(1), cf.ManagedMemory(1).advise("read_mostly"), cf.Device().memory
    return stream.done, stream.record().done, stream.id, stream.priority


@each_mode
def test_creating_polling_and_releasing_are_harmless(stream, mode):
    x = ints(0)
    cycle = [cf.DeviceMemory(8), cf.PinnedMemory(8), kit.chain(x, 1).instantiate()]
    cycle.append(cycle)
    with stream.capture(mode) as capture:
        stream.launch(add(x))
        del cycle
        gc.collect()
        everything_else()
        kit.in_thread(lambda: (everything_else(), ints(3).to_numpy(), ledger.settled()))
        assert (stream.id, stream.priority, stream.blocking) > (0, 0, 0)
        stream.launch(add(x))
    run(capture.graph, stream)
    assert read(x) == 2


def test_the_modes_decide_whose_foreign_calls_invalidate(stream, other):
    def unsafe_call():
        return int(rt.cudaStreamSynchronize(handle)[0])

    def survives(mode, action):
        try:
            with stream.capture(mode):
                stream.fill(x, 0)
                action()
        except cf.CaptureError:
            return False
        return True

    def relaxed_call():
        with cf.thread_capture_mode("relaxed") as previous:
            assert (previous, unsafe_call()) == ("global", 0)

    x, handle = ints(0), other.handle
    actions = unsafe_call, lambda: kit.in_thread(unsafe_call), relaxed_call
    assert [survives("global", action) for action in actions] == [False, False, True]
    assert [survives("thread_local", action) for action in actions] == [False, True, True]
    assert [survives("relaxed", action) for action in actions] == [True, True, True]


class TestItAlwaysEnds:
    def test_after_a_thousand_exceptions(self, stream):
        for _ in range(1000):
            with pytest.raises(Oops), stream.capture() as capture:
                stream.fill(cf.DeviceMemory(1), 0)
                raise Oops
        assert capture.graph.closed
        assert not ledger.settled("graph") + ledger.settled("memory")
        check_usable(stream)

    @pytest.mark.parametrize("error", [Oops, KeyboardInterrupt])
    def test_after_an_exception_in_a_fork(self, stream, other, error):
        with pytest.raises(error), stream.capture(), stream.fork(2) as (a, _):
            a.fill(ints(0), 1)
            other.wait(a)
            other.fill(ints(0), 1)
            raise error
        check_usable(stream)
        check_usable(other)

    def test_when_a_stream_was_never_joined(self, stream, other):
        name = f"{other.handle:#x} joined it and was never waited for"
        with pytest.raises(cf.CaptureError, match=name), stream.capture():
            other.wait(stream)
            other.fill(ints(0), 1)
        check_usable(stream)
        check_usable(other)

    def test_when_other_code_invalidates_it(self, stream):
        x = ints(0)
        with pytest.raises(cf.CaptureError), stream.capture() as capture:
            stream.fill(x, 1)
            invalidate(stream)
            with pytest.raises(cf.CaptureError, match="invalidated"):
                stream.fill(x, 2)
        with pytest.raises(cf.BrokenError):
            capture.graph.instantiate()
        check_usable(stream)

    def test_with_the_users_exception_even_if_invalidated(self, stream):
        with pytest.raises(Oops), stream.capture(), stream.fork(1):
            invalidate(stream)
            raise Oops
        check_usable(stream)

    def test_and_once_invalid_gives_out_no_branch_whose_work_would_run(self, stream, fresh_streams):
        with pytest.raises(Oops), stream.capture(), stream.fork(1) as (branch,):
            invalidate(stream)
            assert branch.capture_info.status == "invalidated"
            with pytest.raises(cf.CaptureError, match="invalidated"):
                _ = branch.handle
            raise Oops
        check_usable(stream)

    def test_when_another_thread_leaves_the_block(self, stream):
        (capture := stream.capture(frameworks=False)).__enter__()
        with pytest.raises(cf.CaptureError):
            kit.in_thread(lambda: capture.__exit__(None, None, None))
        check_usable(stream)

    def test_when_its_stream_or_graph_is_closed_in_the_block(self, stream):
        x = ints(0)
        with stream.capture() as capture:
            stream.launch(add(x))
            capture.graph.close()
        check_usable(stream)
        with stream.capture() as capture:
            stream.launch(add(x))
            stream.close()
        run(capture.graph, cf.Stream())
        assert read(x) == 1


class TestIntoAGraph:
    def test_after_given_nodes(self, stream):
        graph = kit.chain(x := ints(0), 1, 2)
        with stream.capture(into=graph, after=graph["2"]) as capture:
            assert capture.graph is graph
            assert capture.dependencies == (graph["2"],)
            stream.launch(digit(x, 3), label="3")
        run(graph, stream)
        assert (read(x), links(graph)) == (123, {"12", "23"})

    def test_after_an_edge_with_data(self, stream):
        graph, data = kit.chain(x := ints(0), 1), cf.EdgeData(1, type="programmatic")
        with stream.capture(into=graph, after=[(graph["1"], data)]):
            assert stream.capture_info.dependencies == ((graph["1"], data),)
            stream.launch(add(x), label="2")
        assert graph.edges == (cf.Edge(graph["1"], graph["2"], data),)

    def test_an_exception_leaves_it_as_it_was(self, stream):
        graph = kit.chain(x := ints(0), 1, 2)
        before = graph.snapshot()
        with pytest.raises(Oops), stream.capture(into=graph, after=graph["1"]):
            stream.fill(cf.DeviceMemory(1), 1, label="2")
            stream.add_child(kit.chain(x, 3))
            call("fill", "", rt.cudaMemsetAsync, x.handle, 1, 4, stream.handle)
            raise Oops
        assert graph.snapshot() == before
        assert len(ledger.settled("memory")) == 1
        run(graph, stream)
        assert (read(x), graph["2"].kind) == (12, "kernel")

    def test_it_breaks_where_nodes_cannot_be_removed(self, stream, graph):
        graph.add_alloc(1)
        with pytest.raises(Oops), stream.capture(into=graph):
            stream.fill(ints(0), 1)
            raise Oops
        with pytest.raises(cf.BrokenError, match="could not be undone"):
            graph.instantiate()

    def test_it_breaks_when_invalidated_and_its_executables_go_on(self, stream):
        graph = kit.chain(x := ints(0), 1)
        node, step = graph["1"], graph.instantiate()
        with pytest.raises(cf.CaptureError), stream.capture(into=graph):
            invalidate(stream)
        for use in graph.add_empty, lambda: node.dependents, lambda: step["1"].update(grid=2):
            with pytest.raises(cf.BrokenError):
                use()
        step.launch(stream)
        assert read(x) == 1
        assert "broken" in repr(graph)

    def test_bad_requests(self, stream, graph):
        foreign = cf.Graph().add_empty()
        with pytest.raises(ValueError, match="needs into="):
            stream.capture(after=foreign)
        with pytest.raises(cf.OwnershipError):
            stream.capture(into=graph, after=foreign).__enter__()
        with pytest.raises(cf.CaptureError, match="legacy"):
            cf.Stream.legacy().capture().__enter__()
        with pytest.raises(cf.CaptureError, match="only inside"):
            stream.depend_on(foreign)
        check_usable(stream)


def test_dependencies_are_read_added_to_and_replaced(stream):
    x = ints(0)
    with stream.capture() as capture:
        graph = capture.graph
        assert capture.dependencies == ()
        stream.launch(add(x), label="a")
        capture.dependencies = []
        stream.launch(add(x), label="b")
        stream.depend_on(graph["a"])
        assert sorted(labels(capture.dependencies)) == ["a", "b"]
        stream.launch(add(x), label="c")
        capture.dependencies = graph.add_empty(after=graph["a"], label="d")
        stream.launch(add(x), label="e")
    assert links(graph) == {"ac", "bc", "ad", "de"}
    with pytest.raises(cf.CaptureError, match="open capture"):
        _ = capture.dependencies


def test_a_graph_joins_a_capture_as_a_child(stream):
    x = ints(0)
    with stream.capture() as capture, kit.chain(x, 2, 3) as child:
        stream.launch(digit(x, 1))
        assert stream.add_child(child).params.node_count == 2
        stream.launch(digit(x, 4))
    run(capture.graph, stream)
    assert read(x) == 1234


def test_another_librarys_work_is_captured_in_its_place(stream):
    x = ints(5)
    with stream.capture() as capture:
        stream.launch(digit(x, 1))
        call("fill", "", rt.cudaMemsetAsync, x.handle, 0, 4, stream.handle)
        stream.launch(digit(x, 2))
    run(capture.graph, stream)
    assert (read(x), capture.graph.nodes[1].params) == (2, cf.FillParams(4, 1, 0))


def test_threads_capture_at_once():
    barrier = threading.Barrier(4)

    def work():
        stream, x = cf.Stream(), ints(0)
        with stream.capture() as capture:
            barrier.wait(20)
            for _ in range(50):
                stream.launch(add(x))
            barrier.wait(20)
        run(capture.graph, stream, times=2)
        return read(x)

    kit.kernel("add")
    assert kit.in_threads(4, work) == [100] * 4


@pytest.mark.parametrize("mode", ["thread_local", "relaxed"])
@pytest.mark.parametrize("get_default_stream", [cf.Stream.legacy, cf.Stream.per_thread])
def test_work_on_default_stream_is_rejected(stream, mode, get_default_stream):
    def enter_fork(parent):
        with parent.fork(1):
            pass

    x, y, default_stream = ints(0), ints(0), get_default_stream()
    executable = kit.chain(x, 1).instantiate()
    with stream.capture(mode) as capture:
        stream.fill(x, 7)
        for enqueue in (
            lambda s: s.fill(x, 1),
            lambda s: s.launch(add(x)),
            executable.launch,
            enter_fork,
        ):
            with pytest.raises(cf.CaptureError, match="to a default stream inside a capture"):
                enqueue(default_stream)
        with pytest.raises(cf.CaptureError, match="legacy stream"):
            cf.Stream.legacy().wait(stream)
        kit.in_thread(lambda: get_default_stream().fill(y, 2))
    assert (read(x), read(y)) == (0, 2)
    run(capture.graph, stream)
    assert read(x) == 7
