"""find_races and parallelize."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from kit import add, chain, digit, ints, links, read, run, single
from test_foreign_graphs import Foreign

# Order matters to it, and it takes long enough for a missing edge to show on a GPU.
MIX = """__global__ void mix(unsigned* out, int n, const unsigned* in, int m, unsigned salt) {
    for (int i = 0; i < m; i++) salt = salt * 31 + in[i];
    __nanosleep(salt % 3000);
    for (int i = 0; i < n; i++) out[i] = out[i] * 7 + salt;
}"""


def pairs(report):
    return {"".join(sorted(race.first.label + race.second.label)) for race in report}


def fill_natively(stream, memory):
    call("fill", "", rt.cudaMemsetAsync, memory.handle, 0, memory.nbytes, stream.handle)


def foreign(graph):
    """The same nodes, as another library's."""

    return cf.Graph.wrap(Foreign(graph))


class TestRaces:
    def test_they_follow_constness_and_byte_ranges(self, graph):
        x, y = (cf.DeviceMemory(8, "f4") for _ in range(2))
        axpy = kit.kernel("axpy")
        graph.add_kernel(axpy, y[:4], x, 1, 4, grid=1, block=4, label="a")
        graph.add_kernel(axpy, y[4:], x, 1, 4, grid=1, block=4, label="b")
        assert not cf.find_races(graph)
        graph.add_fill(y[3:5], 0, after=graph["a"], label="c")
        graph.add_fill(x[7:], 0, after=graph["b"], label="d")
        report = cf.find_races(graph)
        assert [(r.kind, r.first.label, r.second.label, r.nbytes) for r in report] == [
            ("write-write", "b", "c", 4),
            ("read-write", "a", "d", 4),
        ]
        assert "kernel node 'b' and fill node 'c', on 4 bytes of device memory" in repr(report)

    def test_every_pair_is_listed_up_to_the_limit(self):
        graph = chain(x := ints(0), 1, 2, 3)
        graph.add_fill(x, 0, label="x")
        assert pairs(cf.find_races(graph)) == {"1x", "2x", "3x"}
        report = cf.find_races(graph, limit=2)
        assert (len(report), report.truncated) == (2, True)

    def test_inside_children_and_bodies(self, stream):
        x, flag = ints(0), ints(1)
        with stream.capture() as capture, stream.fork(2) as (a, b):
            with a.if_(flag) as body:
                body.launch(add(x), label="t")
            with a.else_() as body:
                body.launch(add(x), label="e")
            a.launch(add(x), label="z")
            b.add_child(chain(x, 1))
        assert pairs(cf.find_races(capture.graph)) == {"1t", "1e", "1z"}

    def test_an_edge_that_waits_only_for_a_start_orders_nothing(self):
        graph = chain(x := ints(0), 1, 2)
        graph.add_kernel(add(x), after=(graph["2"], cf.EdgeData(2)), label="3")
        assert pairs(cf.find_races(graph)) == {"23"}

    def test_a_condition_that_is_set_too_late(self, graph):
        condition = graph.condition()
        graph.add_if(condition, label="i")
        graph.add_kernel(single("set_condition", condition, ints(1)), label="s")
        assert pairs(cf.find_races(graph)) == {"is"}

    def test_a_use_outside_an_allocations_life(self, graph):
        alloc = graph.add_alloc(1, "i4", label="a")
        address = alloc.memory.handle
        graph.add_fill(alloc.memory, 0)
        free = graph.add_free(alloc, label="f")
        assert not cf.find_races(graph)
        store = cf.Kernel("__global__ void store(long long at) { *(int*)at = 1; }", "store")
        for label, after in ("1", None), ("2", alloc), ("3", free):
            graph.add_kernel(store, address, grid=1, block=1, after=after, label=label)
        report = cf.find_races(graph)
        assert (pairs(report), report[0].kind) == ({"1a", "1f", "2f", "3f"}, "lifetime")

    def test_another_librarys_copies_and_fills_are_seen_through(self, graph):
        x, y = ints(0, 0), ints(0)
        graph.add_fill(x, 1), graph.add_copy(y, x[1:]), graph.add_kernel(add(y))
        report = cf.find_races(foreign(graph))
        assert [(race.first.kind, race.second.kind) for race in report] == [("fill", "copy")]
        assert [(u.node.kind, u.reason) for u in report.unjudged] == [
            ("kernel", "another library added it")
        ]


def custom(parameters, body, *args, prelude=""):
    kernel = cf.Kernel(f"{prelude} __global__ void f({parameters}) {{ {body}; }}", "f")
    return lambda stream: stream.launch(kernel, *args, grid=1, block=1, label="o")


def hidden_writers(x):
    """Nodes that append the digit 2 to `x`, or might, without naming it."""
    table = cf.DeviceMemory.from_numpy(np.array([x.handle], "u8"))
    record = np.array((1.0, x.handle), np.dtype("f8,u8"))[()]
    holder, append = "struct S { double d; int* p; };", "*{0} = *{0} * 10 + 2".format
    in_memory = cf.DeviceMemory.from_numpy(np.array([record]))
    return {
        "raw address": lambda: lambda stream: stream.launch(digit(x.handle, 2), label="o"),
        "integer": lambda: custom("size_t a, int*", append("(int*)a"), x.handle, ints(0)),
        "struct": lambda: custom("S s, int*", append("s.p"), record, ints(0), prelude=holder),
        "struct in memory": lambda: custom("const S* s", append("s->p"), in_memory, prelude=holder),
        "table": lambda: custom("int* const* t", append("*t"), table),
        "bytes": lambda: custom(
            "const unsigned char* b", append("*(int* const*)b"), table.view("u1")
        ),
        "rows": lambda: custom("const size_t* t", append("*(int (*)[1])t[0]"), table),
        "table by address": lambda: custom("int** t, void*", append("*t"), table.handle, table),
        "cast": lambda: custom("const size_t* t", append("(int*)t[0]"), table),
    }


@pytest.mark.parametrize(
    "way",
    ["raw address", "integer", "struct", "struct in memory", "table", "cast", "bytes", "rows"],
)
def test_a_hidden_pointer_keeps_its_node_in_place(stream, way):
    x = ints(0)
    hidden = hidden_writers(x)[way]()
    with stream.capture() as capture:
        stream.launch(digit(x, 1), label="a")
        stream.fill(ints(0), 0, label="b")
        hidden(stream)
        stream.fill(ints(0), 0, label="c")
        stream.launch(digit(x, 3), label="d")
    parallel = cf.parallelize(capture.graph)
    assert links(parallel) == {"ao", "bo", "oc", "od"}
    assert [entry.node.label for entry in cf.find_races(parallel).unjudged] == ["o"]
    run(parallel, stream)
    assert read(x) == 123


@pytest.mark.parametrize(
    ("make", "is_opaque"),
    [
        (lambda: lambda s: s.call(print, label="o"), True),
        (lambda: lambda s: s.record(external=True, label="o"), True),
        (lambda: lambda s: s.wait(cf.Event(), external=True, label="o"), True),
        (lambda: lambda s: s.delay(0, label="o"), True),
        (lambda: custom("int* x", "*x = ++n", ints(0), prelude="__device__ int n;"), True),
        (lambda: custom("int* x", '*x = sinf(*x); printf("%d", *x)', ints(0)), False),
        (
            lambda: custom(
                "int* x, const long long* i",
                "int c = 2; if (c < c * c) x[*i] = 1",
                ints(0),
                ints(0, 0).view("i8"),
            ),
            False,
        ),
        (lambda: custom("int* x, size_t n", "*x = n", ints(0), 1 << 20), False),
    ],
)
def test_what_counts_as_opaque(stream, make, is_opaque):
    work = make()
    with stream.capture() as capture:
        stream.fill(ints(0), 0, label="a")
        work(stream)
        stream.fill(ints(0), 0, label="b")
    assert links(cf.parallelize(capture.graph)) == ({"ao", "ob"} if is_opaque else set())


class TestParallelize:
    def test_it_gives_a_new_graph_and_runs_nothing(self, stream):
        x, y, z = ints(0), ints(0), ints(0)
        with stream.capture() as capture:
            for label, launch in zip("abcd", (digit(x, 1), digit(y, 2)) * 2, strict=True):
                stream.launch(launch, label=label)
            stream.copy(z, x, label="e")
            stream.copy(x, y, label="f")
        parallel = cf.parallelize(capture.graph)
        assert links(parallel) == {"ac", "bd", "ce", "ef", "df"}
        assert (len(capture.graph.edges), read(x)) == (5, 0)
        assert parallel[capture.graph["a"]] is parallel["a"]
        capture.graph.close()
        run(parallel, stream)
        assert (read(x), read(y), read(z)) == (22, 22, 11)

    def test_opaque_nodes_on_two_branches_stay_on_them(self, stream):
        with stream.capture() as capture, stream.fork(2) as branches:
            for branch, (first, second) in zip(branches, ("ab", "cd"), strict=True):
                branch.fill(ints(0), 0, label=first)
                branch.call(print, label=second)
        assert links(cf.parallelize(capture.graph)) == {"ab", "cd"}

    @pytest.mark.parametrize(("grid", "size"), [(1 << 16, 1), (256, 1 << 22)])
    def test_work_that_fills_the_device_stays_in_line(self, stream, grid, size):
        with stream.capture() as capture:
            for label in "ab":
                memory = cf.DeviceMemory(size, "i4")
                stream.launch(kit.kernel("add"), memory, 1, grid=grid, block=256, label=label)
                stream.fill(ints(0), 0, label="x")
        assert links(cf.parallelize(capture.graph)) == {"ab"}

    def test_conditionals_allocations_and_children_are_rebuilt(self, stream, graph):
        left, x, y, out = ints(3), ints(0), ints(0), ints(0)
        scratch = (alloc := graph.add_alloc(2, "i4")).memory
        with stream.capture(into=graph, after=alloc):
            stream.fill(scratch, 0)
            with stream.while_(left, label="w") as body:
                body.launch(add(scratch[1:], 5), label="a")
                body.launch(add(left, -1), label="b")
                body.add_child(chain(x, 1, 2), label="c")
            stream.launch(digit(y, 7), label="y")
            stream.copy(out, scratch[1:])
        graph.add_free(scratch)
        graph["y"].priority = -1
        parallel = cf.parallelize(graph)
        graph.close()
        assert parallel["y"] in parallel.roots
        assert (kit.labels(parallel["w"].bodies[0].roots), parallel["y"].priority) == ([*"abc"], -1)
        assert not cf.find_races(parallel)
        run(parallel, stream)
        assert (read(x), read(y), read(out)) == (121212, 7, 15)

    @pytest.mark.parametrize("function", [cf.parallelize, cf.profile])
    def test_what_can_be_neither_cloned_nor_rebuilt(self, stream, graph, function):
        x = ints(1)
        with stream.capture() as capture, stream.if_(x) as body:
            fill_natively(body, x)
        with pytest.raises(cf.NotSupportedError, match="another library added its fill node"):
            function(capture.graph)
        graph.add_if(condition := graph.condition())
        graph.add_kernel(single("set_condition", condition.handle, x))
        with pytest.raises(cf.NotSupportedError, match="raw handle"):
            function(graph)
        with pytest.raises(TypeError, match="must be a cudaflow Graph"):
            function(cf.Graph().instantiate())

    def test_many_opaque_side_branches(self, graph):
        x, event, last = ints(0), cf.Event(), None
        for _ in range(3000):
            graph.add_record(event, after=(last := graph.add_kernel(add(x), after=last)))
        assert cf.parallelize(graph).snapshot().edge_count == len(graph.edges)

    def test_past_the_limit_it_refuses(self, monkeypatch):
        monkeypatch.setattr("cudaflow.graph.order.MOST_NODES", 2)
        for function in cf.parallelize, cf.find_races, cf.profile:
            with pytest.raises(ValueError, match="the limit is 2"):
                function(chain(ints(0), 1, 2, 3))


views = st.tuples(st.integers(0, 2), st.integers(0, 7), st.integers(1, 8))
steps = st.tuples(st.sampled_from(["mix", "mix", "copy", "fill", "child"]), views, views)


def build(program, stream, mix, buffers):
    """Capture the program, and give each top node's writes and reads as sets of elements."""
    touched = []
    with stream.capture() as capture:
        for i, (verb, *ends) in enumerate(program):
            sizes = [min(size, 8 - start) for _, start, size in ends]
            sizes = [min(sizes)] * 2 if verb == "copy" else sizes
            places = [(b, start, start + n) for (b, start, _), n in zip(ends, sizes, strict=True)]
            dst, src = (buffers[b][start:end] for b, start, end in places)
            writes, reads = ({(b, at) for at in range(start, end)} for b, start, end in places)
            launch = mix.bind(dst, dst.size, src, src.size, i, grid=1, block=1)
            if verb == "fill":
                stream.fill(dst, i, label=str(i))
            elif verb == "copy" and not writes & reads:
                stream.copy(dst, src, label=str(i))
            elif verb == "child":
                stream.add_child(cf.Graph().add_kernel(launch, label=str(i)).graph)
            else:
                stream.launch(launch, label=str(i))
            touched.append((writes, set() if verb == "fill" else reads))
    return capture.graph, touched


def check_random_programs(examples):
    def result(graph):
        for buffer in buffers:
            stream.copy(buffer, np.arange(8, dtype="u4"))
        run(graph, stream)
        return [read(buffer) for buffer in buffers]

    @settings(max_examples=examples)
    @given(st.lists(steps, min_size=1, max_size=20))
    def check(program):
        serial, touched = build(program, stream, mix, buffers)
        parallel = cf.parallelize(serial)
        assert result(parallel) == result(serial)
        report = cf.find_races(parallel)
        assert (report.races, report.unjudged) == ((), ())
        for edge in parallel.edges:
            parallel.remove_edge(*edge)
            assert cf.find_races(parallel)
            parallel.add_edge(*edge)
        for edge in parallel.edges[::2]:
            parallel.remove_edge(*edge)
        nodes, before = parallel.nodes, []
        for node in nodes:
            sources = [nodes.index(source) for source in node.dependencies]
            before.append({*sources, *(a for source in sources for a in before[source])})
        assert {
            tuple(sorted(int(n.label) for n in (r.first, r.second)))
            for r in cf.find_races(parallel)
        } == {
            (a, b)
            for (a, (wa, ra)), (b, (wb, rb)) in itertools.combinations(enumerate(touched), 2)
            if a not in before[b] and (wa & (wb | rb) or ra & wb)
        }

    stream, mix = cf.Stream(), cf.Kernel(MIX, "mix")
    buffers = [cf.DeviceMemory(8, "u4") for _ in range(3)]
    check()


def test_random_programs():
    check_random_programs(100)


@pytest.mark.simulator
def test_random_programs_in_other_orders():
    script = """
        import hypothesis, test_analysis
        hypothesis.settings.register_profile("ci", derandomize=True, database=None, deadline=None)
        hypothesis.settings.load_profile("ci")
        from cudaflow.runtime.simulator import scheduler
        for seed in range(1, 13):
            scheduler._random.seed(seed)
            test_analysis.check_random_programs(12)
        print("done")
    """
    assert kit.python(script, CUDAFLOW_SIMULATE_SEED="1") == "done"
