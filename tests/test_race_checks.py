"""Updates of parallelized graphs that would add a race are rejected."""

import itertools
import random

import pytest

import cudaflow as cf
import kit
from cudaflow.graph import race_checks
from cudaflow.graph.order import Reachability
from cudaflow.graph.pairing import outline
from cudaflow.runtime import rt
from kit import chain, digit, ints, read, run
from ledger import ledger
from test_foreign_graphs import Foreign
from test_updates import Target


@pytest.fixture(params=["graph", "executable"])
def make_target(request, stream):
    return lambda graph: Target(graph, stream, request.param == "executable")


def build_serial(*launches):
    graph, node = cf.Graph(), None
    for index, launch in enumerate(launches):
        node = graph.add_kernel(launch, after=node, label=str(index))
    return graph


def build_unordered(*launches):
    graph = cf.Graph()
    for index, launch in enumerate(launches):
        graph.add_kernel(launch, label=str(index))
    return graph


def build_parallel(*launches):
    return cf.parallelize(build_serial(*launches))


@pytest.mark.parametrize("derivation", ["itself", "clone", "parent", "replaced child"])
def test_racing_operand_is_rejected(make_target, derivation):
    x, y, z = ints(0), ints(0), ints(0)
    graph = build_parallel(digit(x, 1), digit(y, 2))
    if derivation == "clone":
        graph = graph.clone()
    elif derivation == "parent":
        graph = cf.Graph().add_child(graph).graph
    elif derivation == "replaced child":
        (node := cf.Graph().add_child(cf.Graph())).update(graph)
        graph = node.graph
    target = make_target(graph)
    with pytest.raises(cf.GraphUpdateError) as caught:
        target["1"].args[0] = x
    assert caught.value.node.label == "1"
    assert "would race with kernel node '0' on device memory" in caught.value.reason
    with pytest.raises(cf.GraphUpdateError, match="would race"):
        target["0"].update(digit(y, 3))
    target.wait()
    target["0"].args[0] = z
    target["1"].args[0] = x
    target.wait()
    assert (read(x), read(y), read(z)) == (12, 2, 1)


def test_graph_that_was_never_parallelized_is_not_checked(make_target):
    x = ints(0)
    graph = build_unordered(kit.add(x, 1), kit.add(ints(0), 2))
    cf.parallelize(graph)
    target = make_target(graph)
    target["1"].args[0] = x
    target.wait()
    assert read(x) == 3


def test_existing_race_is_allowed_but_not_a_second_one(make_target):
    source = "__global__ void count(int* n, int* y) { atomicAdd(n, 1); *y += 1; }"
    count, n, x, y, z = cf.Kernel(source, "count"), ints(0), ints(0), ints(0), ints(0)
    graph = build_parallel(count.bind(n, x, grid=1, block=1))
    graph.add_kernel(count, n, y, grid=1, block=1, label="1")
    target = make_target(graph)
    target["1"].args[1] = z
    with pytest.raises(cf.GraphUpdateError, match="would race"):
        target["1"].args[1] = x
    target.wait()
    assert (read(n), read(x), read(y), read(z)) == (2, 1, 0, 1)


def test_check_follows_edge_and_node_edits(stream):
    x, y = ints(0), ints(0)
    graph = build_parallel(digit(x, 1), digit(y, 2))
    with pytest.raises(cf.GraphUpdateError):
        graph["1"].args[0] = x
    graph.add_edge(graph["0"], graph["1"])
    graph["1"].args[0] = x
    fill = graph.add_fill(y, 0)
    with pytest.raises(cf.GraphUpdateError, match="fill node"):
        graph["1"].args[0] = y
    graph.remove(fill)
    graph["1"].args[0] = y
    run(graph, stream)
    assert (read(x), read(y)) == (1, 2)


def test_index_does_not_retain_operands():
    graph = build_parallel(digit(ints(0), 1), digit(ints(0), 2))
    graph["0"].args[0] = ints(0)
    executable = graph.instantiate()
    executable["0"].args[0] = ints(0)
    graph.close()
    assert len(ledger.settled("memory")) == 2


def test_raw_address_is_rejected_only_beside_unordered_nodes(make_target):
    x, y = ints(0), ints(0)
    target = make_target(build_parallel(digit(x, 1), digit(y, 2)))
    for label, reason in ("0", "might race .* raw address"), ("1", "would race .* on address"):
        with pytest.raises(cf.GraphUpdateError, match=reason):
            target[label].args[0] = x.handle
    target = make_target(build_parallel(digit(x, 1), digit(x.handle, 2), digit(y, 3)))
    target["1"].args[0] = y.handle
    target.wait()
    assert (read(x), read(y)) == (1, 23)


def test_scalar_that_is_cast_to_an_address_is_checked(make_target):
    source = "__global__ void store(int* y, size_t p, int n) { *(p ? (int*)p : y) = n; }"
    store, x, y, z = cf.Kernel(source, "store"), ints(0), ints(0), ints(0)
    for address in 0, y.handle:
        launches = digit(x, 1), store.bind(y, address, 2, grid=1, block=1)
        target = make_target(cf.parallelize(build_unordered(*launches)))
        with pytest.raises(cf.GraphUpdateError, match="might race"):
            target["1"].args[1] = z.handle
        target["1"].args[2] = 5
    with pytest.raises(cf.GraphUpdateError, match="would race"):
        target["0"].args[0] = y
    target.wait()
    assert (read(x), read(y), read(z)) == (1, 5, 0)


def test_foreign_fill_is_checked_by_its_address_range(make_target):
    x, y, z = ints(0), ints(0), ints(0)
    graph = build_serial(digit(x, 1))
    graph.add_child(cf.Graph.wrap(Foreign(cf.Graph().add_fill(y, 7).graph)), after=graph["0"])
    graph = cf.parallelize(graph)
    target = make_target(graph)
    with pytest.raises(cf.GraphUpdateError, match="race with fill node"):
        target["0"].args[0] = y
    target["0"].args[0] = z
    target.wait()
    executable = graph.instantiate()
    with pytest.raises(cf.GraphUpdateError, match="another library"):
        executable.rebind(y, ints(0))
    assert (read(x), read(y), read(z)) == (0, 7, 1)


def test_node_in_conditional_body_is_checked(stream, make_target):
    x, y, flag = ints(0), ints(0), ints(1)
    with stream.capture() as capture:
        stream.launch(digit(x, 1))
        with stream.if_(flag) as body:
            body.launch(digit(y, 2), label="nested")
    target = make_target(cf.parallelize(capture.graph))
    with pytest.raises(cf.GraphUpdateError, match="would race"):
        target["nested"].args[0] = x
    target["nested"].args[0] = flag
    target.wait()
    assert (read(x), read(y), read(flag)) == (1, 0, 12)


def test_edge_from_allocation_node_counts_as_ordering(stream):
    x, graph = ints(0), build_parallel(digit(ints(0), 1))
    memory = graph.add_alloc(1, "i4", after=graph.add_fill(x, 0)).memory
    copy = graph.add_copy(ints(0), ints(0))
    copy.update(x, memory)
    graph.add_free(memory)
    assert not cf.find_races(graph)


def test_child_update_is_checked(make_target):
    x, y, z = ints(0), ints(0), ints(0)
    graph = chain(x, 9)
    graph.add_child(build_serial(digit(y, 1), digit(z, 2)), after=graph["9"], label="child")
    target = make_target(cf.parallelize(graph))
    for first, second in (x, z), (y, y), (y.handle, z):
        with pytest.raises(cf.GraphUpdateError, match="race") as caught:
            target["child"].update(build_unordered(digit(first, 3), digit(second, 4)))
        assert isinstance(caught.value.node, cf.Node)
    target.wait()
    target["child"].update(build_unordered(digit(z, 3), digit(y, 4)))
    with pytest.raises(cf.GraphUpdateError, match="would race"):
        target["9"].args[0] = y
    target.wait()
    assert (read(x), read(y), read(z)) == (99, 14, 23)


def test_executable_update_is_checked_as_a_whole(stream):
    x, y, z = ints(0), ints(0), ints(0)
    executable = build_parallel(digit(x, 1), digit(y, 2)).instantiate()
    for memory in x, z:
        source = build_unordered(digit(memory, 3), digit(memory, 4))
        with pytest.raises(cf.GraphUpdateError, match="would race") as caught:
            executable.update(source)
        assert caught.value.node is source["1"]
    executable.launch(stream)
    executable.update(build_unordered(digit(y, 3), digit(x, 4)))
    with pytest.raises(cf.GraphUpdateError, match="would race"):
        executable["0"].args[0] = x
    executable.launch(stream)
    assert (read(x), read(y), read(z)) == (14, 23, 0)


def test_parallelized_nodes_pair_with_explicit_ones_in_creation_order(stream):
    """`parallelize` makes sinks by removing edges, which must not change how CUDA pairs them."""
    cells = ints(0, 0, 0)
    views = [cells[i : i + 1] for i in range(3)]
    executable = build_parallel(*(digit(view, 1) for view in views)).instantiate()
    executable.update(build_unordered(*(digit(view, 2) for view in views)))
    executable["0"].enabled = False
    executable.launch(stream)
    assert read(cells) == [0, 2, 2]


def test_scalar_update_skips_the_check(make_target, monkeypatch):
    x = ints(0)
    target = make_target(build_parallel(digit(x, 1), digit(ints(0), 2)))
    monkeypatch.setattr("cudaflow.operations.footprint._of_launch", None)
    target["0"].args[1] = 7
    target.wait()
    assert read(x) == 7


def test_operand_updates_analyze_the_graph_once(make_target, monkeypatch):
    cells = cf.DeviceMemory(400, "i4")
    launches = (digit(cells[i // 2 : i // 2 + 1], 1) for i in range(200))
    target, calls = make_target(build_parallel(*launches)), []

    def count_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))

    count_calls(rt, "cudaGraphGetEdges")
    count_calls(race_checks, "Flat")
    count_calls(Reachability, "__init__")
    for i in range(200):
        target[str(i)].args[0] = cells[200 + i // 2 : 201 + i // 2]
    assert calls.count("__init__") == 1
    assert len(calls) <= 3


@pytest.mark.parametrize("seed", range(20))
def test_reachability_matches_transitive_closure(graph, seed):
    rng, ancestors = random.Random(seed), {}
    for _ in range(20):
        dependencies = rng.sample(
            list(ancestors)[-4:], min(len(ancestors), rng.randint(seed % 2, 4))
        )
        node = graph.add_call(print, after=dependencies)
        ancestors[node] = {node}.union(*(ancestors[other] for other in dependencies))
    reachability = Reachability(outline(graph._open()))
    for a, b in itertools.product(ancestors, repeat=2):
        assert reachability.is_ancestor(a._slot, b._slot) == (a in ancestors[b])
    for a in ancestors:
        unordered = {b._slot for b in ancestors if a not in ancestors[b] and b not in ancestors[a]}
        assert reachability.find_concurrent_node(a._slot) in (unordered or {None})
