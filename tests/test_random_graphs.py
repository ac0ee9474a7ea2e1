"""Random graphs, disabled and updated at random, against a NumPy model.

CUDAFLOW_TEST_SEEDS is the number of seeds, and CUDAFLOW_TEST_FIRST_SEED is the first one.
"""

import collections
import contextlib
import itertools
import os
import random

import attrs
import numpy as np
import pytest

import cudaflow as cf

SEED_COUNT = int(os.environ.get("CUDAFLOW_TEST_SEEDS") or 200)
FIRST_SEED = int(os.environ.get("CUDAFLOW_TEST_FIRST_SEED") or 0)
BUFFER_BYTES = 48
BUFFER_TYPES = ["device"] * 3 + ["pinned"] * 2 + ["pageable"] * 2
SLEEP_NANOSECONDS = 100_000

# The result depends on the order. It sleeps first, so that a node with a lost dependency overtakes.
SOURCE = """
__global__ void mix(unsigned* dst, const unsigned* src, int n, unsigned value, unsigned sleep) {
    if (sleep) __nanosleep(sleep);
    for (int i = 0; i < n; i++) dst[i] = dst[i] * 7 + src[i] * 3 + value;
}"""


@attrs.frozen
class View:
    buffer_index: int
    start: int
    end: int

    def overlaps(self, other):
        return (
            other is not None
            and self.buffer_index == other.buffer_index
            and max(self.start, other.start) < min(self.end, other.end)
        )

    def select(self, buffers, element_size):
        return buffers[self.buffer_index][self.start : self.end].view(f"u{element_size}")


@attrs.frozen
class Operation:
    kind: str
    element_size: int
    dst: View
    src: View | None
    value: int
    sleep_nanoseconds: int

    def has_conflict(self, other):
        pairs = (self.dst, other.dst), (self.dst, other.src), (other.dst, self.src)
        return any(written.overlaps(accessed) for written, accessed in pairs)

    def select_operands(self, buffers):
        return [view and view.select(buffers, self.element_size) for view in (self.dst, self.src)]

    def run_on(self, arrays):
        dst, src = self.select_operands(arrays)
        if self.kind == "kernel":
            dst[:] = dst * 7 + src * 3 + self.value
        else:
            dst[:] = src if self.kind == "copy" else self.value

    def rebind(self, old_index, new_index):
        dst, src = (
            attrs.evolve(v, buffer_index=new_index) if v and v.buffer_index == old_index else v
            for v in (self.dst, self.src)
        )
        return attrs.evolve(self, dst=dst, src=src)


def generate_operation(rng, old=None):
    """Return a random operation. With `old`, return one that CUDA can update that node to."""
    kind = old.kind if old else rng.choice(["kernel", "kernel", "copy", "fill"])
    element_size = old.element_size if old else 4 if kind == "kernel" else rng.choice([1, 2, 4, 8])
    nbytes = element_size * rng.randint(1, 16 // element_size)

    def generate_view(old_view):
        if kind != "copy":
            memory_type = rng.choice(["device", "device", "device", "pinned"])
        elif old_view:
            memory_type = BUFFER_TYPES[old_view.buffer_index]
        else:
            memory_type = rng.choice(["device", *BUFFER_TYPES])
        index = rng.choice([i for i, name in enumerate(BUFFER_TYPES) if name == memory_type])
        # Half of the views start at 0, so that many overlap.
        start = rng.choice([0, rng.randrange(0, BUFFER_BYTES - nbytes + 1, element_size)])
        return View(index, start, start + nbytes)

    dst, src = generate_view(old and old.dst), None
    while kind != "fill" and (src is None or dst.overlaps(src)):
        src = generate_view(old and old.src)
    value = rng.getrandbits(8 * element_size)
    return Operation(kind, element_size, dst, src, value, rng.choice([0, SLEEP_NANOSECONDS]))


def compute_ancestors(dependencies):
    ancestors = []
    for sources in dependencies:
        ancestors.append(set(sources).union(*(ancestors[source] for source in sources)))
    return ancestors


@attrs.frozen
class Topology:
    """The dependencies of the top-level nodes, and for each child those of its own nodes.

    An operation's key is (top-level index, index in the child or 0). Keys sort topologically.
    """

    dependencies: list
    children: dict

    def list_keys(self, index):
        return [(index, i) for i in range(len(self.children.get(index, [()])))]

    def list_unordered_pairs(self):
        outer = compute_ancestors(self.dependencies)
        inner = {index: compute_ancestors(child) for index, child in self.children.items()}
        keys = [key for index in range(len(outer)) for key in self.list_keys(index)]
        return [
            (a, b)
            for a, b in itertools.combinations(keys, 2)
            if not (a[1] in inner[a[0]][b[1]] if a[0] == b[0] else a[0] in outer[b[0]])
        ]

    def parallelize(self, operations):
        """Keep only the order of conflicting nodes. A child conflicts as all its nodes do."""

        def find_dependencies(groups):
            return [
                [
                    i
                    for i, earlier in enumerate(groups[:index])
                    if any(operations[a].has_conflict(operations[b]) for a in earlier for b in keys)
                ]
                for index, keys in enumerate(groups)
            ]

        groups = [self.list_keys(index) for index in range(len(self.dependencies))]
        children = {i: find_dependencies([[key] for key in groups[i]]) for i in self.children}
        return Topology(find_dependencies(groups), children)


def generate_dag(rng, node_count):
    return [rng.sample(range(i), min(i, rng.choice([0, 1, 1, 1, 2, 3]))) for i in range(node_count)]


def generate_forks(rng):
    """Return consecutive forks, each a list of branches of node indices, and their dependencies."""
    forks, dependencies, sinks = [], [], []
    for _ in range(rng.randint(1, 3)):
        forks.append(branches := [])
        for _ in range(rng.choice([1, 1, 2, 3])):
            branches.append(branch := [])
            for _ in range(rng.randint(1, 2)):
                dependencies.append(branch[-1:] or sinks)
                branch.append(len(dependencies) - 1)
        sinks = [branch[-1] for branch in branches]
    return forks, dependencies


def to_label(key):
    return "{}.{}".format(*key)


class RandomProgram:
    """One seed's graph and executable, with the operations that the model expects of each."""

    def __init__(self, seed, stream, kernel, buffers, counts):
        self.rng = rng = random.Random(seed)
        self.stream, self.kernel, self.buffers, self.counts = stream, kernel, buffers, counts
        self.arrays = [np.frombuffer(rng.randbytes(BUFFER_BYTES), "u1").copy() for _ in buffers]
        for buffer, array in zip(buffers, self.arrays, strict=True):
            stream.copy(buffer, array.copy())
        self.forks, dependencies = (
            generate_forks(rng)
            if rng.random() < 0.5
            else (None, generate_dag(rng, rng.randint(2, 8)))
        )
        indices = [index for index in range(len(dependencies)) if rng.random() < 0.15]
        children = {index: generate_dag(rng, rng.randint(1, 3)) for index in indices}
        self.topology = Topology(dependencies, children)
        self.unordered_pairs = self.topology.list_unordered_pairs()
        self.keys = [key for i in range(len(dependencies)) for key in self.topology.list_keys(i)]
        self.initial_operations = operations = {}
        for key in self.keys:
            operations[key] = generate_operation(rng)
            while self.has_race(operations):
                operations[key] = generate_operation(rng)
        self.is_parallelized = rng.random() < 0.5
        if self.is_parallelized:
            self.unordered_pairs = self.topology.parallelize(operations).list_unordered_pairs()
        self.graph, self.graph_operations = self.build_initial_graph(), operations
        self.has_replaced_child = False
        self.instantiate_graph()

    # The model

    def has_race(self, operations):
        return any(
            a in operations and b in operations and operations[a].has_conflict(operations[b])
            for a, b in self.unordered_pairs
        )

    def generate_changes(self, operations, keys):
        return operations | {key: generate_operation(self.rng, operations[key]) for key in keys}

    def try_update(self, name, operations, update):
        """Call `update`, which results in `operations`, and return whether it was accepted."""
        if not self.has_race(operations):
            update()
            self.counts[name, "accepted"] += 1
            return True
        if self.is_parallelized:  # Otherwise it would be accepted, with an undefined result.
            self.assert_rejected(name, update)
        return False

    def assert_rejected(self, name, update):
        with pytest.raises(cf.GraphUpdateError, match="would race") as caught:
            update()
        assert caught.value.node is not None
        self.counts[name, "rejected"] += 1

    def launch_and_compare(self, synchronize):
        self.executable.launch(self.stream)
        for key in self.keys:
            if key not in self.disabled_keys:
                self.exec_operations[key].run_on(self.arrays)
        if synchronize:
            self.stream.synchronize(timeout=20)
            actual = [b if isinstance(b, np.ndarray) else b.to_numpy() for b in self.buffers]
            assert [a.tobytes().hex() for a in actual] == [a.tobytes().hex() for a in self.arrays]

    # Building

    def make_arguments(self, operation):
        dst, src = operation.select_operands(self.buffers)
        if operation.kind != "kernel":
            return dst, operation.value if src is None else src
        args = dst, src, dst.size, operation.value, operation.sleep_nanoseconds
        return (self.kernel.bind(*args, grid=1, block=1),)

    def add_operation(self, graph, key, operations, after):
        add_node = getattr(graph, f"add_{operations[key].kind}")
        return add_node(*self.make_arguments(operations[key]), after=after, label=to_label(key))

    def build_child(self, index, dependencies, operations):
        graph, nodes = cf.Graph(), []
        for i, sources in enumerate(dependencies):
            after = [nodes[source] for source in sources]
            nodes.append(self.add_operation(graph, (index, i), operations, after))
        return graph

    def build_explicit_graph(self, topology, operations):
        graph, nodes = cf.Graph(), []
        for index, sources in enumerate(topology.dependencies):
            after = [nodes[source] for source in sources]
            if index in topology.children:
                child = self.build_child(index, topology.children[index], operations)
                nodes.append(graph.add_child(child, after=after, label=str(index)))
            else:
                nodes.append(self.add_operation(graph, (index, 0), operations, after))
        return graph

    def enqueue_node(self, stream, index, operations):
        if index in self.topology.children:
            child = self.build_child(index, self.topology.children[index], operations)
            stream.add_child(child, label=str(index))
        else:
            operation = operations[index, 0]
            enqueue = getattr(stream, "launch" if operation.kind == "kernel" else operation.kind)
            enqueue(*self.make_arguments(operation), label=to_label((index, 0)))

    def capture_graph(self, operations):
        with self.stream.capture() as capture:
            for branches in self.forks:
                is_serial = len(branches) == 1
                serial_scope = contextlib.nullcontext([self.stream])
                with serial_scope if is_serial else self.stream.fork(len(branches)) as streams:
                    for stream, branch in zip(streams, branches, strict=True):
                        for index in branch:
                            self.enqueue_node(stream, index, operations)
        return capture.graph

    def build_initial_graph(self):
        if self.forks:
            graph = self.capture_graph(self.initial_operations)
        else:
            graph = self.build_explicit_graph(self.topology, self.initial_operations)
        return cf.parallelize(graph) if self.is_parallelized else graph

    def read_topology(self):
        """Return the graph's actual edges. They build update sources, and predict nothing."""

        def list_dependencies(graph):
            nodes = graph.nodes
            return [[nodes.index(source) for source in node.dependencies] for node in nodes]

        children = {i: list_dependencies(self.graph[str(i)].child) for i in self.topology.children}
        return Topology(list_dependencies(self.graph), children)

    # Actions

    def instantiate_graph(self):
        self.executable = self.graph.instantiate()
        self.exec_operations, self.disabled_keys = self.graph_operations, set()

    def toggle_node(self):
        key = self.rng.choice(self.keys)
        node = self.executable[to_label(key)]
        assert node.enabled == (key not in self.disabled_keys)
        node.enabled = key in self.disabled_keys
        self.disabled_keys ^= {key}

    def update_node(self, name, owner, operations):
        """Update a random node of `owner`, and return the operations that it has afterwards."""
        key = self.rng.choice(self.keys)
        node, old = owner[to_label(key)], operations[key]
        new = generate_operation(self.rng, old)
        update = lambda: node.update(*self.make_arguments(new))  # noqa: E731
        if old.kind == "kernel" and self.rng.random() < 0.6:
            index = self.rng.randrange(len(BUFFER_TYPES) - BUFFER_TYPES.count("pageable"))
            position, field = self.rng.choice([(0, "dst"), (1, "src"), (3, "value")])
            if field == "value":
                new, argument = attrs.evolve(old, value=new.value), new.value
            else:
                view = attrs.evolve(getattr(old, field), buffer_index=index)
                new, argument = attrs.evolve(old, **{field: view}), view.select(self.buffers, 4)
            if new.dst.overlaps(new.src):
                return operations
            update = lambda: node.args.__setitem__(position, argument)  # noqa: E731
        new_operations = operations | {key: new}
        return new_operations if self.try_update(name, new_operations, update) else operations

    def update_graph_node(self):
        self.graph_operations = self.update_node("graph node", self.graph, self.graph_operations)

    def update_exec_node(self):
        self.exec_operations = self.update_node("exec node", self.executable, self.exec_operations)

    def update_from_own_graph(self):
        self.executable.update(self.graph)
        self.exec_operations = self.graph_operations

    def update_from_other_graph(self):
        keys = self.rng.sample(self.keys, self.rng.randint(1, len(self.keys)))
        operations = self.generate_changes(self.exec_operations, keys)
        if self.is_parallelized and self.has_race(operations):
            source = self.build_explicit_graph(self.read_topology(), operations)
            self.assert_rejected("other graph", lambda: self.executable.update(source))
        elif not self.has_replaced_child:
            # CUDA guarantees the pairing of nodes only for graphs that are built by the same calls.
            source = self.build_initial_graph()
            self.exec_operations = self.update_node("graph node", source, self.initial_operations)
            self.executable.update(source)
            self.counts["other graph", "accepted"] += 1

    def update_exec_child(self):
        if self.topology.children:
            index = self.rng.choice(list(self.topology.children))
            keys, node = self.topology.list_keys(index), self.executable[str(index)]
            operations = self.exec_operations | {key: self.graph_operations[key] for key in keys}
            child = self.graph[str(index)].child
            if self.try_update("exec child", operations, lambda: node.update(child)):
                self.exec_operations = operations

    def replace_graph_child(self):
        if self.topology.children:
            index = self.rng.choice(list(self.topology.children))
            operations = self.generate_changes(
                self.graph_operations, self.topology.list_keys(index)
            )
            child = self.build_child(index, self.read_topology().children[index], operations)
            if self.try_update(
                "graph child", operations, lambda: self.graph[str(index)].update(child)
            ):
                self.graph_operations, self.has_replaced_child = operations, True
                self.instantiate_graph()  # The old executable cannot address the new child.

    def rebind_buffer(self):
        old = self.exec_operations[self.rng.choice(self.keys)].dst.buffer_index
        indices = [i for i, name in enumerate(BUFFER_TYPES) if name == BUFFER_TYPES[old]]
        new = self.rng.choice([index for index in indices if index != old])
        operations = {key: op.rebind(old, new) for key, op in self.exec_operations.items()}

        def rebind():
            self.executable.rebind(self.buffers[old], self.buffers[new])

        # Unlike other updates, it is checked in every executable, and within each node too.
        if self.has_race(operations) or any(op.dst.overlaps(op.src) for op in operations.values()):
            self.assert_rejected("rebind", rebind)
        else:
            self.try_update("rebind", operations, rebind)
            self.exec_operations = operations

    def run(self):
        weights = {
            self.toggle_node: 8,
            self.update_exec_node: 4,
            self.update_graph_node: 3,
            self.update_from_own_graph: 1,
            self.update_from_other_graph: 1,
            self.update_exec_child: 2,
            self.replace_graph_child: 1,
            self.rebind_buffer: 2,
        }
        for iteration in range(5):
            for action in self.rng.choices(list(weights), list(weights.values()), k=3):
                action()
            # Without synchronization, the next updates happen with this launch in flight.
            self.launch_and_compare(synchronize=iteration == 4 or self.rng.random() < 0.6)


def test_random_graphs_match_numpy_model(stream):
    allocators = {"device": cf.DeviceMemory, "pinned": cf.PinnedMemory, "pageable": np.zeros}
    buffers = [allocators[name](BUFFER_BYTES, "u1") for name in BUFFER_TYPES]
    kernel, counts = cf.Kernel(SOURCE, "mix"), collections.Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + SEED_COUNT):
        try:
            RandomProgram(seed, stream, kernel, buffers, counts).run()
        except BaseException as error:
            error.add_note(f"Failed with CUDAFLOW_TEST_FIRST_SEED={seed} CUDAFLOW_TEST_SEEDS=1")
            raise
    print(sorted(counts.items()))
    if SEED_COUNT >= 200:
        names = "graph node", "exec node", "other graph", "graph child", "rebind"
        assert all(counts[key] for key in itertools.product(names, ["accepted", "rejected"]))
