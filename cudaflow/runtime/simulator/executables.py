"""Instantiating, launching and updating."""

from __future__ import annotations

import collections
import ctypes
import graphlib
from typing import Any

from . import scheduler, work
from .api import Handled, Refusal, api, expect, this_thread, unmodelled
from .graphs import Graph, Node
from .scheduler import Task
from .streams import Stream, unsafe
from .work import Work

_AUTO_FREE, _DEVICE_LAUNCH = 1, 4
_SWITCHABLE = work.KERNEL, work.MEMCPY, work.MEMSET
_IN_BODIES = *_SWITCHABLE, work.CHILD, work.EMPTY, work.CONDITIONAL
_IF, _WHILE = 0, 1


class Executable(Handled, native="cudaGraphExec_t"):
    def __init__(self, source: Graph, flags: int) -> None:
        self.source, self.flags, self.device = source, flags, this_thread.device
        self.twins: dict[Node, Node] = {}
        self.graph = source.copy(None, self.twins, public=False)
        self.last: Task | None = None
        graphs = self.graph.walk()
        try:
            self.order = {
                graph: list(
                    graphlib.TopologicalSorter({n: n.before for n in graph.nodes}).static_order()
                )
                for graph in graphs
            }
        except graphlib.CycleError:
            raise Refusal(1) from None
        conditionals = [n for n in self.twins.values() if n.work.kind == work.CONDITIONAL]
        driven = sorted(node.work.subject[0] for node in conditionals)
        expect(driven == sorted(handle for graph in graphs for handle in graph.conditions))
        for graph in {g for node in conditionals for body in node.inner for g in body.walk()}:
            for job in (node.work for node in graph.nodes):
                expect(job.kind in _IN_BODIES and (job.kind != work.MEMCPY or all(job.subject)))
        if flags & _DEVICE_LAUNCH:
            kinds = {node.work.kind for node in self.twins}
            expect(kinds and kinds <= {*_SWITCHABLE, work.CHILD} and not flags & _AUTO_FREE)

    def twin(self, node: Node) -> Node:
        expect(node in self.twins)
        return self.twins[node]

    def replace(self, node: Node, job: Work) -> None:
        twin = self.twin(node)
        expect(_can_become(twin.work, job))
        twin.work = job

    def take(self, own: Graph, source: Graph) -> None:
        graphs, nodes = _pair(own, source)
        for old, new in nodes:
            expect(_can_become(old.work, new.work), 910)
            expect(new.work.kind != work.ALLOC or source is self.source, 910)
        for old, new in nodes:
            old.work = new.work
        for graph, other in graphs:
            graph.conditions, graph.user_objects = dict(other.conditions), list(other.user_objects)


def _can_become(old: Work, new: Work) -> bool:
    if not old.kind == new.kind == work.MEMCPY:
        return old.kind == new.kind
    were, are = ([bool(end and end.pooled) for end in job.subject] for job in (old, new))
    return were == are


def _pair(own: Graph, source: Graph) -> tuple[list[Any], list[Any]]:
    """Leaves pair up in the order of creation, and then each pair's dependencies in theirs."""
    graphs = [(own, source)]
    twins: dict[Node, Node] = {}
    for old, new in graphs:
        were, are = ([node for node in graph.nodes if not node.after] for graph in (old, new))
        expect(len(old.nodes) == len(new.nodes) and len(were) == len(are), 910)
        pending = list(zip(were, are, strict=True))
        for a, b in pending:
            if a not in twins:
                same = [*a.before.values()] == [*b.before.values()] and len(a.inner) == len(b.inner)
                expect(same, 910)
                pending += zip(a.before, b.before, strict=True)
                graphs += zip(a.inner, b.inner, strict=True)
            expect(twins.setdefault(a, b) is b, 910)
    return graphs, list(twins.items())


class _Run:
    """One launch. Later updates of the executable do not reach it."""

    def __init__(self, executable: Executable) -> None:
        self._order = executable.order
        self._jobs = {n: n.work for n in executable.twins.values() if n.enabled}
        self._conditions = [c for graph in self._order for c in graph.conditions.values()]
        self._held = [graph.user_objects for graph in self._order]

    def reset(self) -> None:
        for value, default in self._conditions:
            if default is not None:
                value.value = default

    def end(self) -> None:
        self._held = []

    def expand(self, graph: Graph, start: Task) -> Task:
        tasks: dict[Node, Task] = {}
        for node in self._order[graph]:
            job = self._jobs.get(node) or Work(work.EMPTY)
            after: list[Task | None] = [tasks[source] for source in node.before] or [start]
            if job.kind == work.CHILD:
                tasks[node] = self.expand(node.inner[0], Task(None, after))
            elif job.kind == work.CONDITIONAL:
                decided = Task(None, after)
                tasks[node] = Task(None, [decided])
                self._branch(node, job, decided, tasks[node])
            else:
                after += [job.subject.task] if job.kind == work.WAIT else []
                tasks[node] = Task(job.action, after, on_host=job.kind == work.HOST)
                if job.kind == work.RECORD:
                    job.subject.task, job.subject.captured = tasks[node], None
        return Task(None, [start, *tasks.values()])

    def _branch(self, node: Node, job: Work, after: Task, end: Task) -> None:
        """Once `after` is over, run the body that the condition picks, and hold up `end`."""

        def decide() -> None:
            value = ctypes.c_uint.from_address(job.subject[0]).value
            index = int(not value) if job.params in (_IF, _WHILE) else value
            if index < len(node.inner):
                end.wait_for(body := self.expand(node.inner[index], decision))
                if job.params == _WHILE:
                    self._branch(node, job, body, end)

        end.wait_for(decision := Task(decide, [after]))
        decision.rank = decision.serial  # Last, so that an endless loop starves no other work.


@api(1)
def cudaGraphInstantiate(handle: Any, flags: int) -> Any:
    unsafe()
    graph = Graph.of(handle)
    expect(not graph.capturing, 900)
    expect(graph.parent is None and not (graph.is_unique and graph.executables), 801)
    executable = Executable(graph, flags).register()
    graph.executables += 1
    return executable.handle


@api(survives_faults=True)
def cudaGraphExecDestroy(handle: Any) -> None:
    unsafe()
    executable = Executable.of(handle)
    if work.CONDITIONAL in executable.graph.kinds or executable.flags & _DEVICE_LAUNCH:
        scheduler.finish_everything()
    executable.source.executables -= 1
    for graph in executable.order:
        graph.user_objects = []
    executable.unregister()


@api()
def cudaGraphLaunch(handle: Any, on: Any) -> None:
    executable, stream = Executable.of(handle), Stream.uncaptured(on)
    expect(executable.device == stream.device)
    if executable.last and executable.graph.has_memory_nodes and not executable.flags & _AUTO_FREE:
        kinds = collections.Counter(node.work.kind for node in executable.graph.nodes)
        expect(kinds[work.ALLOC] == kinds[work.FREE])

    def launch(run: _Run) -> None:
        start = Task(run.reset, [*stream.tail(), executable.last])
        stream.last = executable.last = Task(run.end, [run.expand(executable.graph, start)])

    scheduler.defer_sigint(launch, _Run(executable))


@api()
def cudaGraphUpload(handle: Any, on: Any) -> None:
    expect(Executable.of(handle).device == Stream.uncaptured(on).device)


@api(1)
def cudaGraphExecUpdate(handle: Any, graph: Any) -> None:
    Executable.of(handle).take(Executable.of(handle).graph, Graph.of(graph))


@api()
def cudaGraphExecChildGraphNodeSetParams(handle: Any, node: Any, graph: Any) -> None:
    executable = Executable.of(handle)
    executable.take(executable.twin(Node.of(node)).inner[0], Graph.of(graph))


def _switchable(handle: Any, node: Any) -> Node:
    twin = Executable.of(handle).twin(Node.of(node))
    expect(twin.work.kind in _SWITCHABLE)
    return twin


api(1, name="cudaGraphExecGetFlags")(lambda handle: Executable.of(handle).flags & 7)
api(1, name="cudaGraphNodeGetEnabled")(lambda *args: int(_switchable(*args).enabled))


@api()
def cudaGraphNodeSetEnabled(handle: Any, node: Any, enabled: int) -> None:
    exec_node = _switchable(handle, node)
    if exec_node.work.kind != work.KERNEL:
        # On a GPU, a disabled memset node loses the order between its neighbours, or faults.
        unmodelled("cudaGraphNodeSetEnabled for memset and memcpy nodes")
    exec_node.enabled = bool(enabled)
