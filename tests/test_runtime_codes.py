"""Raw runtime calls. They pin each error code of the simulator to the one that a GPU gives."""

import ast
import ctypes
import re

import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import NAMES_CONDITIONALS, call, rt

THREAD_LOCAL = rt.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
PINNED = {}


def pins(code):
    return lambda case: PINNED.setdefault(case, code) and case


def ok(name, *args):
    return call("call", name, getattr(rt, f"cuda{name}"), *args)


def code(name, *args):
    return int(getattr(rt, f"cuda{name}")(*args)[0])


class Raw:
    """Handles for one case. It ends the captures that the case leaves open."""

    def __init__(self):
        self._held, self._captures = [], []
        self.a, self.b = self.keep(cf.Stream()), self.keep(cf.Stream())
        self.event, self.memory = self.keep(cf.Event()), self.keep(cf.DeviceMemory(4))

    def keep(self, resource):
        self._held.append(resource)
        return resource.handle

    def begin(self, stream):
        graph = ok("GraphCreate", 0)
        ok("StreamBeginCaptureToGraph", stream, graph, [], None, 0, THREAD_LOCAL)
        self._captures.append(stream)
        self.work(stream)
        return graph

    def work(self, stream):
        ok("MemsetAsync", self.memory, 0, 4, stream)

    def join(self):
        ok("EventRecord", self.event, self.a)
        return code("StreamWaitEvent", self.b, self.event, 0)

    def end(self):
        for stream in self._captures:
            error, graph = rt.cudaStreamEndCapture(stream)
            if not error:
                ok("GraphDestroy", graph)
        ok("StreamSynchronize", self.a)


@pins(1)
def duplicate_edge(raw):
    graph = kit.chain(kit.ints(0), 1, 2)
    a, b = ([rt.cudaGraphNode_t(node.handle)] for node in graph)
    return code("GraphAddDependencies", graph.handle, a, b, None, 1)


@pins(1)
def instantiating_a_cycle(raw):
    graph = kit.chain(kit.ints(0), 1, 2)
    a, b = ([rt.cudaGraphNode_t(node.handle)] for node in graph)
    ok("GraphAddDependencies", graph.handle, b, a, None, 1)
    return code("GraphInstantiate", graph.handle, 0)


@pins(1)
def a_host_node_in_a_body(raw):
    graph, params = cf.Graph(), rt.cudaHostNodeParams()
    params.fn = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
    ok("GraphAddHostNode", graph.add_if(graph.condition()).bodies[0].handle, [], 0, params)
    return code("GraphInstantiate", graph.handle, 0)


@pins(2)
def too_much_memory(raw):
    return code("MallocAsync", 1 << 44, raw.a)


@pins(36)
def a_call_newer_than_the_driver(raw):
    if not hasattr(rt, "cudaGraphGetId") or ok("DriverGetVersion") >= 13010:
        pytest.skip("needs bindings that are newer than the driver")
    return code("GraphGetId", raw.keep(cf.Graph()))


@pins(101)
def no_such_device(raw):
    return code("SetDevice", 99)


@pins(304)
def drawing_to_no_folder(raw):
    return code("GraphDebugDotPrint", raw.keep(cf.Graph()), b"/no/such/folder/graph.dot", 0)


@pins(400)
def timing_without_a_record(raw):
    return code("EventElapsedTime", raw.event, raw.event)


@pins(401)
def ending_no_capture(raw):
    return code("StreamEndCapture", raw.a)


@pins(401)
def removing_a_node_during_a_capture(raw):
    return code("GraphDestroyNode", ok("GraphAddEmptyNode", raw.begin(raw.a), [], 0))


@pins(500)
def no_such_kernel(raw):
    return code("LibraryGetKernel", kit.kernel("add")._open().on(0).handle, b"missing")


@pins(600)
def unfinished_work(raw):
    with kit.held(stream := cf.Stream()):
        return code("StreamQuery", stream.handle)


@pins(800)
def a_call_from_a_callback(raw):
    stream, codes = cf.Stream(), []
    host_function_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    function = host_function_type(lambda _: codes.append(code("StreamQuery", raw.a)))
    code("LaunchHostFunc", stream.handle, ctypes.cast(function, ctypes.c_void_p).value, 0)
    stream.synchronize()
    return codes[0]


@pins(801)
def cloning_a_conditional(raw):
    graph = cf.Graph()
    graph.add_if(graph.condition())
    return code("GraphClone", graph.handle)


@pins(801)
def removing_beside_an_allocation(raw):
    graph = cf.Graph().add_alloc(1).graph
    return code("GraphDestroyNode", graph.add_empty().handle)


@pins(900)
def waiting_during_a_capture(raw):
    raw.begin(raw.a)
    return code("StreamSynchronize", raw.b)


@pins(901)
def ending_an_invalidated_capture(raw):
    waiting_during_a_capture(raw)
    return code("StreamEndCapture", raw.a)


@pins(902)
def merging_captures(raw):
    raw.begin(raw.a), raw.begin(raw.b)
    return raw.join()


@pins(903)
def ending_on_a_joined_stream(raw):
    raw.begin(raw.a), raw.join()
    return code("StreamEndCapture", raw.b)


@pins(904)
def leaving_a_stream_unjoined(raw):
    raw.begin(raw.a), raw.join(), raw.work(raw.b)
    return code("StreamEndCapture", raw.a)


@pins(905)
def capturing_a_wait_for_outside_work(raw):
    raw.work(raw.a), raw.begin(raw.b)
    return raw.join()


@pins(906)
def the_legacy_stream_during_a_blocking_capture(raw):
    raw.begin(raw.keep(cf.Stream(blocking=True)))
    return code("MemsetAsync", raw.memory, 0, 4, rt.cudaStreamLegacy)


@pins(907)
def querying_a_captured_event(raw):
    raw.begin(raw.a), ok("EventRecord", raw.event, raw.a)
    return code("EventQuery", raw.event)


@pins(908)
def ending_in_another_thread(raw):
    raw.begin(raw.a)
    return kit.in_thread(lambda: code("StreamEndCapture", raw.a))


@pins(910)
def updating_from_another_topology(raw):
    step = raw.keep(cf.Graph().instantiate())
    return code("GraphExecUpdate", step, raw.keep(cf.Graph().add_empty().graph))


@pins(914)
def work_queue_resources(raw):
    if not hasattr(rt, "cudaStreamGetDevResource") or ok("DriverGetVersion") >= 13010:
        pytest.skip("needs bindings that are newer than the driver")
    return code("StreamGetDevResource", raw.a, rt.cudaDevResourceType(1000))


@pins(999)
def the_type_of_a_conditional(raw):
    if NAMES_CONDITIONALS:
        pytest.skip("needs CUDA 12 bindings")
    with cf.Graph() as graph:
        return code("GraphNodeGetType", graph.add_if(graph.condition()).handle)


@pytest.mark.parametrize("case", PINNED)
def test_the_code(case):
    raw = Raw()
    try:
        assert case(raw) == PINNED[case]
    finally:
        raw.end()


FAULTS = {"*(int*)x = 1": 700, "assert(x)": 710, "__trap()": 719}


@pytest.mark.parametrize("statement", FAULTS)
def test_the_code_of_a_fault(statement):
    script = f"""
        import os
        stream, source = cf.Stream(), "__global__ void f(long long x) {{ {statement}; }}"
        stream.launch(cf.Kernel(source, "f"), 0, grid=1, block=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The driver prints a failed assertion.
        try:
            stream.synchronize()
        except cf.FatalDeviceError as error:
            print(error.code)
    """
    assert kit.python(script) == str(FAULTS[statement])


def test_every_code_of_the_simulator_is_pinned():
    codes = set()
    for path in (kit.ROOT / "cudaflow/runtime/simulator").glob("*.*"):
        text = path.read_text()
        arguments = re.findall(r"cudaflow_fault\((.*)\)", text)
        for node in ast.walk(ast.parse(text)) if path.suffix == ".py" else ():
            name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
            if name in ("expect", "Refusal", "invalidate"):
                arguments += map(ast.unparse, node.args[name == "expect" :])
        codes.update(map(int, re.findall(r"\b[1-9]\d*", " ".join(arguments))))
    assert codes == {*PINNED.values(), *FAULTS.values()}
