"""What every resource promises, and devices."""

import copy

import numpy as np
import pytest

import cudaflow as cf
import kit
from kit import add, ints, read
from ledger import ledger

# How to make each, and a use of it.
RESOURCES = {
    "Stream": (cf.Stream, lambda r, s: r.synchronize()),
    "Event": (cf.Event, lambda r, s: s.record(r)),
    "DeviceMemory": (lambda: cf.DeviceMemory(4), lambda r, s: s.fill(r, 0)),
    "PinnedMemory": (lambda: cf.PinnedMemory(4), lambda r, s: np.asarray(r)),
    "ManagedMemory": (lambda: cf.ManagedMemory(4), lambda r, s: r.to_numpy()),
    "Kernel": (lambda: cf.Kernel(kit.SOURCE, "nothing"), lambda r, s: s.launch(r, grid=1, block=1)),
    "Graph": (cf.Graph, lambda r, s: r.add_empty()),
    "GraphExec": (lambda: cf.Graph().instantiate(), lambda r, s: r.launch(s)),
}


@pytest.mark.parametrize("name", RESOURCES)
def test_life_of_a_resource(name, stream):
    make, use = RESOURCES[name]
    with make() as resource:
        use(resource, stream)
        assert not resource.closed
        assert type(resource.handle) is int
        assert resource.handle
        assert resource.device == cf.Device(0)
        assert repr(resource).startswith(f"<{name} ")
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            copy.copy(resource)
    resource.close()
    assert resource.closed
    assert repr(resource).endswith("closed>")
    for late in (lambda: use(resource, stream), lambda: resource.handle, resource.__enter__):
        with pytest.raises(cf.ClosedError, match=name):
            late()
    stream.close()
    assert not ledger.settled()


@pytest.mark.parametrize("name", RESOURCES)
def test_a_dropped_resource_goes_without_the_collector(name):
    resource = RESOURCES[name][0]()
    assert ledger.live()
    del resource
    assert not ledger.settled()


def test_the_leak_check_can_fail():
    event = cf.Event()
    with pytest.raises(AssertionError, match=r"leaked.*event"):
        ledger.check()
    event.close()


def test_device_facts():
    device = cf.Device(np.int64(0))
    assert device == cf.Device.current() == cf.Device(device)
    assert cf.Device.count() >= 1
    assert device.name.isprintable()
    assert device.name
    assert device.capability >= (7, 0)
    assert 0 < device.memory.free <= device.memory.total


@pytest.mark.parametrize(
    ("index", "error"), [(-1, ValueError), (99, ValueError), ("0", TypeError), (0.0, TypeError)]
)
def test_a_bad_device_index(index, error):
    with pytest.raises(error, match="device must be"):
        cf.Device(index)


@pytest.mark.cuda13
def test_resource_snapshots(stream):
    context = cf.Device().context
    assert context.id == cf.Device().context.id
    assert stream.resources() == context.resources()
    assert stream.resources().sm_count >= stream.resources().min_partition >= 1
    with pytest.raises(ValueError, match="kind must be one of"):
        stream.resources("cores")


def test_a_missing_function_names_the_version(stream, monkeypatch):
    monkeypatch.delattr("cudaflow.runtime.rt.cudaStreamGetDevResource", raising=False)
    with pytest.raises(cf.NotSupportedError, match=r"CUDA 13\.0"):
        stream.resources()


@pytest.mark.two_devices
class TestTwoDevices:
    def test_the_block_restores_the_current_device(self):
        with pytest.raises(KeyError), cf.Device(1):
            with cf.Device(0):
                assert cf.Event().device.index == 0
            assert cf.Event().device.index == 1
            raise KeyError
        assert cf.Device.current().index == 0

    def test_work_never_changes_the_current_device(self):
        stream, x = cf.Stream(device=1), ints(1, device=1)
        stream.launch(add(x))
        with stream.capture() as capture:
            stream.launch(add(x, 10))
            assert cf.Device.current().index == 0
        kit.run(capture.graph, stream)
        assert read(x) == 12
        assert x.pointer_attributes.device == 1
        assert cf.Device.current().index == 0

    def test_another_devices_objects_are_refused(self, stream):
        far = ints(1, device=1)
        for mistake in (
            lambda: stream.fill(far, 0),
            lambda: stream.launch(add(far)),
            lambda: stream.copy(far, np.zeros(1, "i4")),
            lambda: stream.record(cf.Event(device=1)),
            lambda: cf.Graph(device=1).instantiate().launch(stream),
            lambda: cf.Graph().add_child(cf.Graph(device=1)),
            lambda: stream.capture(into=cf.Graph(device=1)),
            lambda: cf.DeviceMemory(1, device=1, stream=stream),
        ):
            with pytest.raises(ValueError, match="device"):
                mistake()

    def test_copies_between_devices(self, stream, graph):
        near, far, back = ints(1, 2), ints(0, 0, device=1), ints(0, 0)
        stream.copy(far, near)
        graph.add_copy(back, far)
        kit.run(graph, stream)
        assert read(far) == read(back) == [1, 2]

    def test_a_stream_waits_for_another_devices(self, stream):
        far, pinned = cf.Stream(device=1), cf.PinnedMemory.from_numpy(np.zeros(1, "i4"))
        stream.launch(kit.digit(pinned, 1))
        far.wait(stream)
        far.launch(kit.digit(pinned, 2))
        assert read(pinned) == 12
