"""Random edits, compared with a plain Python model and with what CUDA itself reports."""

import copy
import graphlib
import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from ledger import ledger

CELLS = 64
# Each node has a cell. It gets the node's amount plus the cell of its first dependency, if the node
# had one when it was added, so a lost edge or operand changes the result.
SOURCE = """extern "C" __global__ void carry(int* cell, const int* from, const int* amount) {
    *cell = (from ? *from : 0) + *amount;
}"""
picks = st.integers(0, 1000)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


def ask_cuda(graph):
    """The handles of the nodes and edges, with no cudaflow code between."""

    def listing(function):
        count = call("list", "", function, graph.handle, 0)[-1]
        return call("list", "", function, graph.handle, count)[:2] if count else ([], [])

    ends = (map(int, side) for side in listing(rt.cudaGraphGetEdges))
    return [int(node) for node in listing(rt.cudaGraphGetNodes)[0]], set(zip(*ends, strict=True))


class Model:
    def __init__(self):
        self.amounts, self.sources, self.before, self.disabled = {}, {}, {}, set()

    @property
    def edges(self):
        return {(a, b) for b, before in self.before.items() for a in before}

    def order(self, *extra):
        sorter = graphlib.TopologicalSorter(self.before)
        for a, b in extra:
            sorter.add(b, a)
        return list(sorter.static_order())

    def result(self):
        cells = [0] * CELLS
        for cell in self.order():
            if cell not in self.disabled:
                source = self.sources[cell]
                cells[cell] = self.amounts[cell] + (0 if source is None else cells[source])
        return cells


class Edits(RuleBasedStateMachine):
    kernel = None

    def __init__(self):
        super().__init__()
        self.stream, self.cells = cf.Stream(), cf.DeviceMemory(CELLS, "i4")
        self.numbers = itertools.count()
        self.graphs, self.executables, self.dead = {cf.Graph(): Model()}, {}, []

    def cell(self, index):
        return None if index is None else self.cells[index : index + 1]

    def a_node(self, which, number):
        graph = pick((g for g, model in self.graphs.items() if model.amounts), which)
        return graph, self.graphs[graph], pick(self.graphs[graph].amounts, number)

    has_nodes = precondition(lambda self: any(model.amounts for model in self.graphs.values()))
    has_executables = precondition(lambda self: self.executables)

    @rule(which=picks, amount=picks, after=st.lists(picks, max_size=3), captured=st.booleans())
    def add(self, which, amount, after, captured):
        model, cell = self.graphs[graph := pick(self.graphs, which)], next(self.numbers)
        before = list(dict.fromkeys(pick(model.amounts, n) for n in after if model.amounts))
        source, nodes = next(iter(before), None), [graph[str(other)] for other in before]
        with kit.ints(amount) as operand:
            args = self.cell(cell), self.cell(source), operand
            launch = self.kernel.bind(*args, grid=1, block=1)
        if captured:
            with self.stream.capture(into=graph, after=nodes):
                self.stream.launch(launch, label=str(cell))
        else:
            graph.add_kernel(launch, after=nodes, label=str(cell))
        model.amounts[cell], model.sources[cell], model.before[cell] = amount, source, before

    @has_nodes
    @rule(which=picks, number=picks)
    def remove(self, which, number):
        graph, model, cell = self.a_node(which, number)
        self.dead.append(graph[str(cell)])
        graph.remove(self.dead[-1])
        del model.amounts[cell], model.sources[cell], model.before[cell]
        model.before = {b: [a for a in before if a != cell] for b, before in model.before.items()}

    @has_nodes
    @rule(which=picks, start=picks, end=picks)
    def toggle_edge(self, which, start, end):
        graph, model, a = self.a_node(which, start)
        b = pick(model.amounts, end)
        nodes = graph[str(a)], graph[str(b)]
        if a in model.before[b]:
            graph.remove_edge(*nodes)
            model.before[b].remove(a)
            if model.sources[b] == a:
                nodes[1].args[1] = model.sources[b] = None
            return
        try:
            model.order((a, b))
        except graphlib.CycleError:
            with pytest.raises(ValueError, match="cycle"):
                graph.add_edge(*nodes)
        else:
            graph.add_edge(*nodes)
            model.before[b].append(a)

    @has_nodes
    @rule(which=picks, number=picks, amount=picks)
    def update(self, which, number, amount):
        graph, model, cell = self.a_node(which, number)
        graph[str(cell)].args[2], model.amounts[cell] = kit.ints(amount), amount

    @rule(which=picks)
    def clone(self, which):
        graph = pick(self.graphs, which)
        self.graphs[clone := graph.clone()] = copy.deepcopy(self.graphs[graph])
        assert [clone[node] for node in graph] == list(clone)

    @rule(which=picks)
    def close(self, which):
        graph = pick(self.graphs, which)
        self.dead += graph.nodes
        graph.close()
        del self.graphs[graph]
        self.graphs = self.graphs or {cf.Graph(): Model()}

    @rule(which=picks)
    def instantiate(self, which):
        graph = pick(self.graphs, which)
        self.executables[graph.instantiate()] = copy.deepcopy(self.graphs[graph])

    @has_executables
    @rule(which=picks, number=picks, amount=picks, enabled=st.booleans())
    def update_a_node_of_an_executable(self, which, number, amount, enabled):
        model = self.executables[step := pick(self.executables, which)]
        if model.amounts:
            node = step[str(cell := pick(model.amounts, number))]
            try:
                node.args[2] = kit.ints(amount)
            except cf.ClosedError:
                assert any(dead._slot is node._slot for dead in self.dead)
                return
            node.enabled, model.amounts[cell] = enabled, amount
            model.disabled = model.disabled - {cell} if enabled else model.disabled | {cell}

    @has_executables
    @rule(which=picks, source=picks)
    def update_an_executable(self, which, source):
        step, graph = pick(self.executables, which), pick(self.graphs, source)
        old, new = self.executables[step], self.graphs[graph]
        if old.disabled:
            return
        try:
            step.update(graph)
        except cf.GraphUpdateError:
            assert list(old.before.items()) != list(new.before.items())
            # The refusal was cudaflow's, and must be the one that CUDA would have given.
            assert rt.cudaGraphExecUpdate(step.handle, graph.handle)[0]
        else:
            self.executables[step] = copy.deepcopy(new)

    @has_executables
    @rule(which=picks)
    def close_an_executable(self, which):
        pick(self.executables, which).close()
        self.executables = {e: model for e, model in self.executables.items() if not e.closed}

    @invariant()
    def graphs_match(self):
        for graph, model in self.graphs.items():
            cells = {node.handle: int(node.label) for node in graph}
            handles, links = ask_cuda(graph)
            assert [cells[handle] for handle in handles] == list(model.amounts)
            assert {(cells[a], cells[b]) for a, b in links} == model.edges
            assert {(int(a.label), int(b.label)) for a, b in graph.edges} == model.edges
            assert {int(n.label) for n in graph.roots} == {
                c for c, b in model.before.items() if not b
            }
        assert all(node.closed for node in self.dead)

    @invariant()
    def executables_give_the_models_result(self):
        for step, model in self.executables.items():
            self.stream.fill(self.cells, 0)
            step.launch(self.stream)
            np.testing.assert_array_equal(self.cells.to_numpy(), model.result())

    def teardown(self):
        for resource in *self.graphs, *self.executables, self.stream, self.cells:
            resource.close()
        assert not ledger.settled("memory")


def test_random_edits(monkeypatch):
    with cf.Kernel(SOURCE, "carry") as kernel:
        monkeypatch.setattr(Edits, "kernel", kernel)
        Edits.TestCase.settings = settings(max_examples=60, stateful_step_count=50)
        Edits.TestCase().runTest()
