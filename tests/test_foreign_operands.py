"""Our memory, where only another library's work has its address."""

import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from kit import ints, read
from ledger import ledger


def copy_raw(stream, dst_address, src_address):
    kind = rt.cudaMemcpyKind.cudaMemcpyDefault
    call("copy", "", rt.cudaMemcpyAsync, dst_address, src_address, 4, kind, stream.handle)


@pytest.mark.parametrize("in_body", [False, True])
def test_foreign_copy_node_retains_its_source(stream, in_body):
    source, out, flag = ints(7), ints(0), ints(1)
    addresses = out.handle, source.handle
    with stream.capture() as capture:
        if in_body:
            with stream.if_(flag) as body:
                copy_raw(body, *addresses)
        else:
            copy_raw(stream, *addresses)
    executable = capture.graph.instantiate()
    source.close(), capture.graph.close()
    ledger.settled()
    assert ledger.holds(addresses[1])
    executable.launch(stream)
    assert read(out) == 7


def test_address_read_in_capture_is_retained(stream):
    with stream.capture() as capture, ints(7) as x:
        address = x.handle
        stream.fill(ints(0), 0)
    ledger.settled()
    assert ledger.holds(address)
    capture.graph.close()
    ledger.settled()
    assert not ledger.holds(address)


def test_read_waits_for_foreign_kernel_node(stream, graph):
    x = ints(0)
    stream.delay(0)
    graph.add_kernel(kit.add(x.handle, 3))
    clone = call("clone", "", rt.cudaGraphClone, graph.handle)
    executable = cf.Graph.wrap(clone).instantiate(upload=stream)
    stream.delay(0.02)
    executable.launch(stream)
    assert read(x) == 3
    call("destroy", "", rt.cudaGraphDestroy, clone)


def test_write_completes_before_unknown_consumer_can_read(stream):
    x, consumer = ints(0), call("create", "", rt.cudaStreamCreateWithPriority, 1, 0)
    capsule = x.__dlpack__(stream=int(consumer))
    stream.delay(0.02)
    stream.fill(x, 1)
    assert stream.done
    del capsule
    with kit.held(stream):
        stream.fill(x, 2)
    assert read(x) == 2
    call("destroy", "", rt.cudaStreamDestroy, consumer)


@pytest.mark.parametrize("export", [kit.ByInterface, lambda x: x.__dlpack__(stream=1)])
def test_consumer_on_legacy_stream_reads_later_writes(stream, export):
    x, out = ints(0), ints(0)
    exported = export(x)
    stream.delay(0.02)
    stream.fill(x, 4)
    copy_raw(legacy := cf.Stream.legacy(), out.handle, x.handle)
    legacy.synchronize()
    assert (read(out), bool(exported)) == (4, True)
