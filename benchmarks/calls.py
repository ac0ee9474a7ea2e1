"""Host time for each call, beside the bare bindings and each peer's fastest idiom."""

import gc
import timeit

import torch

import cudaflow as cf

from .sides import SIDES
from .timing import heading, interleave, row


def sized(size):
    each = f"graph of {size:,}, per node"
    return [
        (
            f"add a kernel node: {each}",
            size,
            ("", "graph = chain(size)", "graph = None"),
            ("", "graph = chain(size)", "GraphDestroy(graph)"),
            ("", "graph = chain(size)", "graph = None"),
        ),
        (
            f"list nodes and edges: {each}",
            size,
            ("graph = chain(size)", "kept = graph.nodes, graph.edges", "graph = kept = None"),
            (
                "graph = chain(size)",
                "kept = GraphGetNodes(graph, size), GraphGetEdges(graph, size - 1)",
                "GraphDestroy(graph)",
            ),
            ("graph = chain(size)", "kept = graph.nodes(), graph.edges()", "graph = kept = None"),
        ),
        (
            f"instantiate: {each}",
            size,
            ("graph = chain(size)", "kept = graph.instantiate()", "graph = kept = None"),
            (
                "graph = chain(size)",
                "kept = GraphInstantiate(graph, 0)[1]",
                "GraphExecDestroy(kept); GraphDestroy(graph)",
            ),
            ("graph = chain(size)", "kept = graph.instantiate()", "graph = kept = None"),
        ),
        (
            f"update an executable from a graph: {each}",
            size,
            ("kept = chain(size).instantiate(); graph = chain(size)", "kept.update(graph)", ""),
            (
                "old = chain(size); kept = GraphInstantiate(old, 0)[1]; graph = chain(size)",
                "GraphExecUpdate(kept, graph)",
                "GraphExecDestroy(kept); GraphDestroy(graph); GraphDestroy(old)",
            ),
            ("kept = chain(size).instantiate(); graph = chain(size)", "kept.update(graph)", ""),
        ),
        (
            f"clone: {each}",
            size,
            ("graph = chain(size)", "kept = graph.clone()", ""),
            (
                "graph = chain(size)",
                "kept = GraphClone(graph)[1]",
                "GraphDestroy(kept); GraphDestroy(graph)",
            ),
        ),
        (f"snapshot: {each}", size, ("graph = chain(size)", "kept = graph.snapshot()", "")),
    ]


CHECKED = "launch(axpy, y, x, a, 256, grid=1, block=256)"
BEGIN = "(block := stream.capture(frameworks=False)).__enter__()"
END = "block.__exit__(None, None, None)"
CORE_LAUNCH = "launch(stream, config, axpy, y, x, a, n)"
CUPY_LAUNCH = "axpy((1,), (256,), args, stream=stream)"
# A name; the nodes in a graph, or 0 to repeat the call; and for each side None, a statement, or
# (setup, statement, cleanup). In a statement `a` differs from call to call.
ROWS = [
    ("launch a bound kernel", 0, "stream.launch(bound)", "GraphLaunch(step, stream)", CORE_LAUNCH, CUPY_LAUNCH),
    (
        "launch two bound kernels in turn", 0,
        ("turns = iter([bound, other] * 200)", "stream.launch(next(turns))", ""),
        "GraphExecKernelNodeSetParams(step, node, params); GraphLaunch(step, stream)",
        CORE_LAUNCH, CUPY_LAUNCH,
    ),
    (
        "launch with four checked arguments", 0,
        ("a = 0.0", f"a += 1; stream.{CHECKED}", ""),
        "GraphExecKernelNodeSetParams(step, node, params); GraphLaunch(step, stream)",
        CORE_LAUNCH, CUPY_LAUNCH, "y.add_(x)",
    ),
    ("the same, on a wrapped stream", 0, ("a = 0.0", f"a += 1; wrapped.{CHECKED}", "")),
    ("the same, with tensors", 0, ("a = 0.0; x, y = tx, ty", f"a += 1; stream.{CHECKED}", "")),
    (
        "the same, with tensors, in `current()`", 0,
        (
            "a = 0.0; x, y = tx, ty; (block := lent.current()).__enter__()",
            f"a += 1; lent.{CHECKED}",
            "block.__exit__(None, None, None)",
        ),
    ),
    (
        "launch into a capture", 0,
        (BEGIN, "stream.launch(bound)", END),
        ("StreamBeginCapture(stream, mode)", "add(stream)", "GraphDestroy(StreamEndCapture(stream)[1])"),
        ("stream = device.create_graph_builder().begin_building()", CORE_LAUNCH, "stream.end_building()"),
        ("stream.begin_capture()", CUPY_LAUNCH, "stream.end_capture()"),
    ),
    ("launch a graph", 0, "step.launch(stream)", "GraphLaunch(step, stream)", "step.launch(stream)", "step.launch(stream)", "step.replay()"),
    (
        "change an argument in an executable", 0,
        ("a = 0.0", "a += 1; args[2] = a", ""),
        "GraphExecKernelNodeSetParams(step, node, params)",
        "view.update(config=config, kernel=axpy, args=args)",
    ),
    (
        "capture and instantiate one operation", 0,
        "with stream.capture(frameworks=False) as c: stream.launch(bound)\nc.graph.instantiate()",
        "StreamBeginCapture(stream, mode); add(stream); g = StreamEndCapture(stream)[1]\n"
        "GraphExecDestroy(GraphInstantiate(g, 0)[1]); GraphDestroy(g)",
        "b = device.create_graph_builder().begin_building(); launch(b, config, axpy, y, x, a, n)\n"
        "b.end_building().complete()",
        f"stream.begin_capture(); {CUPY_LAUNCH}; stream.end_capture()",
        "with torch.cuda.graph(torch.cuda.CUDAGraph()): y.add_(x)",
    ),
    (
        "the same, with PyTorch's `capture_begin`", 0, *[None] * 4,
        (
            "torch.cuda.set_stream(stream)",
            "g = torch.cuda.CUDAGraph(); g.capture_begin(); y.add_(x); g.capture_end()",
            "torch.cuda.set_stream(torch.cuda.default_stream())",
        ),
    ),
    ("the same, with PyTorch and CuPy joining", 0, "with lent.capture() as c: lent.launch(bound)\nc.graph.instantiate()"),
    ("record an event", 0, "stream.record(event)", "EventRecord(event, stream)", "stream.record(event)", "stream.record(event)", "event.record(stream)"),
    ("wait for an event", 0, "stream.wait(event)", "StreamWaitEvent(stream, event, 0)", "stream.wait(event)", "stream.wait_event(event)", "event.wait(stream)"),
    ("wait for another stream", 0, "stream.wait(second)", "EventRecord(event, second); StreamWaitEvent(stream, event, 0)", "stream.wait(second)", "stream.wait_event(second.record(event))", "stream.wait_stream(second)"),
    (
        "query a pending event", 0,
        *((f"hold(stream); {record}", query, "") for record, query in (
            ("stream.record(event)", "event.done"), ("EventRecord(event, stream)", "EventQuery(event)"),
            ("stream.record(event)", "event.is_done"), ("stream.record(event)", "event.done"), ("event.record(stream)", "event.query()"),
        )),
    ),
    ("query a stream", 0, "stream.done", "StreamQuery(stream)", None, "stream.done", "stream.query()"),
    ("query a finished event again", 0, "event.done", "EventQuery(event)", "event.is_done", "event.done", "event.query()"),
    ("synchronize an idle stream", 0, "stream.synchronize()", "StreamSynchronize(stream)", "stream.sync()", "stream.synchronize()", "stream.synchronize()"),
    ("copy 1 KiB on the device", 0, "stream.copy(y, x)", "MemcpyAsync(y, x, 1024, kind, stream)", "x.copy_to(y, stream=stream)", "to.copy_from_device_async(of, 1024, stream)", "y.copy_(x)"),
    ("upload 1 KiB", 0, "stream.copy(y, pinned)", "MemcpyAsync(y, pinned, 1024, kind, stream)", "pinned.copy_to(y, stream=stream)", "to.copy_from_host_async(pinned.ptr, 1024, stream)", "y.copy_(pinned, non_blocking=True)"),
    ("fill 1 KiB with zeros", 0, "stream.fill(y, 0)", "MemsetAsync(y, 0, 1024, stream)", "y.fill(0, stream=stream)", "to.memset_async(0, 1024, stream)", "y.zero_()"),
    ("fill 1 KiB with 1.5", 0, "stream.fill(y, 1.5)", None, "y.fill(half, stream=stream)", "y.fill(1.5)", "y.fill_(1.5)"),
    ("copy 1 KiB between tensors", 0, "stream.copy(ty, tx)"),
    ("1 KiB from NumPy", 0, "cf.DeviceMemory.from_numpy(host)", None, None, "cupy.asarray(host)", "torch.from_numpy(host).cuda()"),
    ("1 KiB to NumPy", 0, "y.to_numpy()", None, None, "y.get()", "y.cpu().numpy()"),
    ("slice", 0, "y[1:9]", None, None, "y[1:9]", "y[1:9]"),
    ("export by DLPack", 0, ("y = cf.DeviceMemory(256, 'f4')", "y.__dlpack__()", ""), None, "y.__dlpack__()", "y.__dlpack__()", "y.__dlpack__()"),
    (
        "allocate and free in stream order (CuPy and PyTorch: from their caches)", 0,
        "cf.DeviceMemory(1024, stream=stream).close()",
        "FreeAsync(MallocAsync(1024, stream)[1], stream)",
        "allocate(1024, stream=stream).close()", "alloc(1024)", "torch.empty(256, device='cuda')",
    ),
    ("create and close an event", 0, "cf.Event().close()", "EventDestroy(EventCreateWithFlags(2)[1])", "device.create_event().close()"),
    ("create and close a stream", 0, "cf.Stream().close()", "StreamDestroy(StreamCreateWithFlags(1)[1])", "device.create_stream().close()"),
    ("bind a kernel", 0, "axpy.bind(y, x, 1.0, 256, grid=1, block=256)"),
    ("fork two streams and join them", 0, "with stream.fork(2): pass"),
    ("make a stream the frameworks' current one", 0, "with lent.current(): pass", None, None, "with stream: pass", "with stream: pass"),
    ("queue a host callback", 0, ("", "stream.call(int)", "stream.synchronize()"), None, None, ("", "stream.launch_host_func(int, 0)", "stream.synchronize()")),
    ("capture an `if_` block", 0, (BEGIN, "with stream.if_(flag) as body: body.launch(bound)", END)),
    ("find a node of an executable by label", 0, "step['axpy']"),
    ("disable and enable a node", 0, "view.enabled = False; view.enabled = True", "GraphNodeSetEnabled(step, node, 0); GraphNodeSetEnabled(step, node, 1)", "view.disable(); view.enable()"),
    ("upload an executable", 0, "step.upload(stream)", "GraphUpload(step, stream)", "step.upload(stream)", "step.upload(stream)"),
    (
        "add a copy node and remove it", 0,
        ("graph = chain(1)", "graph.remove(graph.add_copy(y, x))", ""),
        ("graph = chain(1)", "GraphDestroyNode(GraphAddMemcpyNode1D(graph, [], 0, y, x, 1024, kind)[1])", "GraphDestroy(graph)"),
        ("graph = chain(1)", "graph.memcpy(y, x, 1024).destroy()", ""),
    ),
    (
        "remove an edge and add it", 0,
        ("graph = chain(2); p, q = graph.nodes", "graph.remove_edge(p, q); graph.add_edge(p, q)", ""),
        ("graph = chain(2); p, q = GraphGetNodes(graph, 2)[1]", "GraphRemoveDependencies(graph, [p], [q], None, 1); GraphAddDependencies(graph, [p], [q], None, 1)", "GraphDestroy(graph)"),
        ("graph = chain(2); (p, q), = graph.edges(); after = p.succ", "after.discard(q); after.add(q)", ""),
    ),
    *sized(10)[:3], *sized(1000), *sized(100_000)[:3],
    # These come last, since freeing what they make waits for an idle device.
    ("allocate 1 KiB of pinned memory", 1, "kept = cf.PinnedMemory(1024)", ("", "kept = HostAlloc(1024, 0)[1]", "FreeHost(kept)"), "kept = core.LegacyPinnedMemoryResource().allocate(1024)"),
    ("allocate 1 KiB of managed memory", 1, "kept = cf.ManagedMemory(1024)", ("", "kept = MallocManaged(1024, 1)[1]", "Free(kept)")),
    ("compile and load a kernel", 1, "kept = cf.Kernel(SOURCE, 'axpy')", None, "kept = core.Program(SOURCE, 'c++', options).compile('cubin').get_kernel('axpy')"),
]  # fmt: skip


def hold(stream):
    """Keep any library's stream busy while a sample is taken."""
    cf.Stream.wrap(stream).delay(0.003)


def side(names, code, size):
    setup, statement, cleanup = code if isinstance(code, tuple) else ("", code, "")
    calls = 1 if size else 200

    def sample():
        scope = names | {"size": size, "hold": hold, "gc": gc}
        exec(setup, scope)
        # With `global`, so that the setup and the cleanup see what the statement binds.
        before = "global a, graph, kept; gc.enable()"
        seconds = timeit.timeit(statement, before, number=calls, globals=scope)
        exec(cleanup, scope)
        torch.cuda.synchronize()
        return 1e6 * seconds / (size or calls)

    return sample


def run():
    scopes = [make() for make in SIDES.values()]
    heading("Host time for each call, in µs", "", *SIDES)
    for name, size, *codes in ROWS:
        sides = zip(SIDES, scopes, codes, strict=False)
        rounds = 3 if size > 1000 else 9
        found = interleave(
            {who: side(names, code, size) for who, names, code in sides if code}, rounds
        )
        row(name, *(found.get(who, "") for who in SIDES))
