"""Control flow on the device: blocks on a stream, and conditions that kernels set."""

import contextlib
import ctypes
import math

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.ownership import reclaiming
from cudaflow.runtime import rt
from kit import add, digit, ints, read, run, single
from ledger import ledger


def results(graph, stream, driver, values, out):
    """What `out` holds after a replay with each value."""
    found = []
    with graph.instantiate() as step:
        for value in values:
            stream.fill(driver, value)
            stream.fill(out, 0)
            step.launch(stream)
            found.append(read(out))
    return found


@pytest.mark.parametrize(
    ("dtype", "true"), [("?", True), ("i1", -1), ("i4", 2), ("u8", 2**32), ("f4", 0.5), ("f8", -1)]
)
def test_if_and_else(stream, dtype, true):
    flag, x = cf.DeviceMemory(1, dtype), ints(0)
    with stream.capture() as capture:
        stream.launch(digit(x, 1))
        with stream.if_(flag, label="choice") as body:
            body.launch(digit(x, 2))
            body.fill(flag, 0)  # The value has been read, so the else block still does not run.
        with stream.else_() as body:
            body.launch(digit(x, 3))
        stream.launch(digit(x, 4))
    assert results(capture.graph, stream, flag, [true, 0, true], x) == [124, 134, 124]
    assert capture.graph["choice"].params == cf.ConditionalParams("if", 2)


def test_while_tests_before_every_iteration(stream):
    left, x = ints(0), ints(0)
    with stream.capture() as capture, stream.while_(left) as body:
        body.launch(add(x, 10))
        body.launch(add(left, -1))
    assert results(capture.graph, stream, left, [3, 0, 1], x) == [30, 0, 10]


def test_switch(stream):
    index, x = cf.DeviceMemory(1, "i8"), ints(0)
    with stream.capture() as capture:
        with stream.switch(index, 3) as switch:
            for i in 2, 0:
                with switch.case(i) as body:
                    body.launch(digit(x, i + 1))
        stream.launch(digit(x, 9))
    values = [0, 1, 2, 3, -1, 2**32]
    assert results(capture.graph, stream, index, values, x) == [19, 9, 39, 9, 9, 9]


def test_nesting_with_forks_inside_and_outside(stream):
    rows, columns, cells, turns, aside = (ints(0) for _ in range(5))
    with stream.capture() as capture, stream.fork(2) as (main, side):
        side.launch(add(aside))
        with main.while_(rows) as outer:
            outer.copy(columns, rows)
            with outer.fork(2) as (a, b):
                a.launch(add(turns))
                with b.while_(columns) as inner:
                    inner.launch(add(columns, -1))
                    with inner.if_(columns) as body:
                        body.launch(add(cells))
                    with inner.else_() as body:
                        body.launch(add(cells, 100))
                a.launch(add(turns))
            outer.launch(add(rows, -1))
        side.launch(digit(aside, 7))
    assert results(capture.graph, stream, rows, [4], cells) == [406]
    assert (read(turns), read(aside)) == (8, 17)


def test_deep_nesting(stream):
    flag, x = ints(0), ints(0)
    with stream.capture() as capture, contextlib.ExitStack() as blocks:
        body = stream
        for _ in range(30):
            body = blocks.enter_context(body.if_(flag))
            body.launch(add(x))
    assert results(capture.graph, stream, flag, [1, 0], x) == [30, 0]


def test_nodes_in_a_body_are_updated_in_an_executable(stream):
    def capture(x, amount):
        with stream.capture() as capture:
            stream.fill(left, 2)
            with stream.while_(left) as body:
                body.launch(add(x, amount), label="add")
                body.launch(add(left, -1))
        return capture.graph

    left, x, y = ints(0), ints(0), ints(0)
    step = capture(x, 1).instantiate()
    step["add"].args[1] = 5
    step.launch(stream)
    step.update(capture(y, 7))
    step.launch(stream)
    assert (read(x), read(y)) == (10, 14)


def test_an_executable_keeps_to_the_rules_of_its_bodies(stream):
    def capture(block):
        with stream.capture() as capture, block(flag, label="block") as body:
            body.copy(pinned, flag, label="copy")
        return capture.graph

    flag, pinned = ints(0), cf.PinnedMemory(1, "i4")
    step = (graph := capture(stream.if_)).instantiate()
    with pytest.raises(cf.NotSupportedError, match="use PinnedMemory"):
        step["copy"].update(dst=np.zeros(1, "i4"))
    with pytest.raises(cf.GraphUpdateError, match="from if to while"):
        step.update(capture(stream.while_))
    with pytest.raises(cf.NotSupportedError, match="condition that a block made"):
        graph.remove(graph["block"])


def test_a_body_takes_children_and_outer_allocations(stream, graph):
    flag, out, memory = ints(1), ints(0), graph.add_alloc(1, "i4").memory
    with stream.capture(into=graph), stream.if_(flag) as body:
        body.fill(memory, 4)
        body.copy(out, memory)
        body.add_child(kit.chain(out, 2))
    graph.add_free(memory)
    run(graph, stream, times=2)
    assert read(out) == 42


class TestConditions:
    @pytest.mark.parametrize(
        ("add_node", "expected"),
        [
            (lambda g, c, after: g.add_if(c, after=after), [0, 1, 1]),
            (lambda g, c, after: g.add_if(c, else_=True, after=after), [2, 1, 1]),
            (lambda g, c, after: g.add_switch(c, 2, after=after), [1, 2, 0]),
        ],
    )
    def test_a_users_kernel_sets_one(self, stream, graph, add_node, expected):
        value, x, condition = ints(0), ints(0), graph.condition()
        setter = graph.add_kernel(single("set_condition", condition, value))
        node = add_node(graph, condition, setter)
        for i, body in enumerate(node.bodies):
            body.add_kernel(digit(x, i + 1))
        assert node.condition is condition
        assert results(graph, stream, value, [0, 1, 2], x) == expected

    @pytest.mark.parametrize("in_context", [False, pytest.param(True, marks=pytest.mark.cuda13)])
    def test_the_default_comes_back_at_each_launch(self, stream, graph, in_context):
        left, x = ints(0), ints(0)
        going = graph.condition(default=1, context=cf.Device().context if in_context else None)
        with stream.capture(into=graph.add_while(going).bodies[0]):
            stream.launch(add(x))
            stream.launch(add(left, -1))
            stream.launch(single("set_condition", going, left))
        assert results(graph, stream, left, [3, 1], x) == [3, 1]

    def test_without_reset_the_value_lasts(self, stream, graph):
        x, condition = ints(0), graph.condition(reset=False)
        setter = graph.add_kernel(single("set_condition", condition, ints(1)))
        graph.add_if(condition, after=setter).bodies[0].add_kernel(add(x))
        step = graph.instantiate()
        step.launch(stream)
        step[setter].enabled = False
        step.launch(stream)
        assert read(x) == 2

    def test_one_drives_a_block(self, stream):
        x = ints(0)
        with stream.capture() as capture, stream.if_(capture.graph.condition(1)) as body:
            body.launch(add(x))
        run(capture.graph, stream)
        assert read(x) == 1

    def test_misuse_is_refused(self, stream, graph):
        condition = graph.condition()
        setter = single("set_condition", condition, ints(1))
        with pytest.raises(ValueError, match="must drive a conditional node"):
            graph.instantiate()
        for mistake in (
            lambda: cf.Graph().add_if(condition),
            lambda: cf.Graph().add_kernel(setter),
            lambda: stream.launch(setter),
        ):
            with pytest.raises(cf.OwnershipError):
                mistake()
        node = graph.add_if(condition)
        with pytest.raises(ValueError, match="already drives"):
            graph.add_while(condition)
        with graph.instantiate():
            for mistake in graph.clone, graph.instantiate, lambda: cf.Graph().add_child(graph):
                with pytest.raises(cf.NotSupportedError, match="conditional nodes"):
                    mistake()
        with node.bodies[0] as body:
            inside = body.add_empty(label="inside")
        assert graph["inside"] is body["inside"] is inside
        graph.remove(node)
        assert body.closed
        assert "inside" not in graph
        graph.add_if(condition)
        graph.instantiate()

    def test_closing_waits_for_no_unrelated_work_and_frees_the_operands(self, stream, other, graph):
        graph.add_if(graph.condition(1)).bodies[0].add_fill(x := ints(0), 1)
        step, address = graph.instantiate(), x.handle
        step.launch(stream)
        stream.synchronize()
        with kit.held(other):
            for resource in x, graph, step:
                resource.close()
            assert kit.eventually(lambda: not ledger.holds(address))
            assert not other.done


def test_what_a_body_cannot_hold_is_refused_at_that_line(stream):
    flag, x, with_call = ints(1), ints(0), cf.Graph()
    with_call.add_call(print)
    with stream.capture() as capture, stream.if_(flag, label="if") as body:
        for mistake in (
            lambda: body.call(print),
            lambda: body.record(external=True),
            lambda: body.wait(cf.Event(), external=True),
            lambda: body.copy(x, np.zeros(1, "i4")),
            lambda: body.add_child(with_call),
            lambda: capture.graph["if"].bodies[0].add_alloc(1),
        ):
            with pytest.raises(cf.NotSupportedError, match="in the body of a conditional"):
                mistake()
        with pytest.raises(cf.CaptureError, match="block is open"):
            stream.launch(add(x))
        body.launch(add(x))
    with pytest.raises(cf.ClosedError):
        body.launch(add(x))
    run(capture.graph, stream)
    assert read(x) == 1


def test_a_bad_block_leaves_the_capture_whole(stream):
    flag, x = ints(1), ints(0)
    with pytest.raises(cf.CaptureError, match=r"only inside stream\.capture"):
        stream.if_(flag).__enter__()
    with stream.capture() as capture:
        for block, error, words in (
            (stream.if_(True), TypeError, "not bool"),
            (stream.if_(ints(1, 1)), ValueError, "one element"),
            (stream.while_(np.ones(1, "i4")), TypeError, "cannot reach"),
            (stream.switch(flag.view("f4"), 2), TypeError, "an integer"),
            (stream.else_(), cf.CaptureError, "directly follow"),
        ):
            with pytest.raises(error, match=words):
                block.__enter__()
        with stream.switch(flag, 2) as switch:
            with switch.case(1) as body:
                body.launch(add(x))
            for case, words in (1, "already"), (2, "case must be"):
                with pytest.raises(ValueError, match=words):
                    switch.case(case).__enter__()
    run(capture.graph, stream)
    assert read(x) == 1


def test_an_exception_in_a_body_fails_the_capture(stream):
    flag = ints(1)
    with pytest.raises(KeyError), stream.capture(), stream.while_(flag) as outer:
        with outer.if_(flag) as body, body.fork(2) as (a, _):
            a.fill(flag, 0)
            raise KeyError
    with pytest.raises(cf.CaptureError, match="KeyError"), stream.capture():
        with contextlib.suppress(KeyError), stream.while_(flag):
            raise KeyError
    stream.launch(add(flag))
    assert read(flag) == 2


def test_a_body_that_other_code_invalidates_breaks_the_graph_and_not_the_process():
    script = """
        import gc
        from cudaflow.runtime import rt
        stream, x = cf.Stream(), ints(1)
        for depth in 1, 2:
            try:
                with stream.capture() as capture, contextlib.ExitStack() as blocks:
                    body = stream
                    for _ in range(depth):
                        body = blocks.enter_context(body.if_(x))
                    body.launch(add(x))
                    rt.cudaStreamSynchronize(body.handle)
            except cf.CaptureError:
                print("failed")
            try:
                capture.graph.instantiate()
            except cf.BrokenError:
                print("broken")
            capture.graph.close()
        del capture
        gc.collect()
        stream.launch(add(x))
        print(read(x))
    """
    assert kit.python(script).split() == ["failed", "broken"] * 2 + ["2"]


def test_another_librarys_forbidden_node_is_named_at_the_end_of_the_body(stream):

    flag, callback = ints(1), ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
    with pytest.raises(cf.NotSupportedError, match="no call node"), stream.capture():
        with stream.if_(flag) as body:
            rt.cudaLaunchHostFunc(body.handle, callback, 0)


def test_a_block_costs_no_calls_for_the_other_branches(stream, monkeypatch, fresh_streams):
    flag, x, calls = ints(1), ints(*[0] * 40), []
    record = rt.cudaEventRecord
    monkeypatch.setattr(rt, "cudaEventRecord", lambda *args: calls.append(args) or record(*args))
    with stream.capture(frameworks=False) as capture, stream.fork(40) as branches:
        for i, branch in enumerate(branches):
            with branch.if_(flag) as body:
                body.launch(add(x[i : i + 1], i))
    assert len(calls) < 3 * 40
    run(capture.graph, stream)
    assert read(x) == list(range(40))


@pytest.mark.parametrize("when", ["before", "in its body", "in another's body", "after"])
def test_a_branch_takes_foreign_work_whenever_its_handle_is_read(stream, when, fresh_streams):
    flag, x, handles = ints(1), ints(0), []

    def at(moment, of):
        if moment == when:
            handles.append(of.handle)

    with stream.capture(frameworks=False) as capture, stream.fork(2) as (left, right):
        left.launch(digit(x, 1))
        at("before", left)
        with left.if_(flag) as body:
            at("in its body", body)
            body.launch(digit(x, 2))
        with right.if_(flag, label="right"):
            at("in another's body", left)
        at("after", left)
        assert right.capture_info.id == left.capture_info.id == stream.capture_info.id
        ((before, _),) = left.capture_info.dependencies
        assert not rt.cudaMemsetAsync(x.handle + 1, 1, 1, *handles)[0]
        left.launch(digit(x, 3))
    assert [type(node) for node in before.dependents] == [cf.FillNode]
    run(capture.graph, stream)
    assert read(x) == (12 + 256) * 10 + 3


def test_running_out_of_memory_does_not_wait_for_a_loop_that_holds_none(stream, monkeypatch):
    monkeypatch.setattr(reclaiming, "PATIENCE_SECONDS", math.inf)
    going = cf.PinnedMemory.from_numpy(np.ones(1, "i4"))
    flag, x, unused = np.asarray(going), ints(0), cf.PinnedMemory(4)
    with stream.capture() as capture, stream.while_(going) as body:
        body.delay(0.001)
    (step := capture.graph.instantiate()).launch(stream)
    stream.copy(x, np.ones(1, "i4"))
    unused.close()
    try:
        with pytest.raises(cf.OutOfMemoryError):
            cf.DeviceMemory(1 << 44)
    finally:
        flag[0] = 0
    assert (read(x), step.closed) == (1, False)
