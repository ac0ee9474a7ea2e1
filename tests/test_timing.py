"""Reading timers and timing events that only a graph records."""

import pytest

import cudaflow as cf
import kit
from kit import ints

NOT_REPLAYED = "never been recorded.*launch the graph"


def test_captured_timer_raises_until_first_replay(stream):
    x = ints(0)
    with stream.capture() as capture, stream.timer() as timer:
        stream.fill(x, 1)
    with pytest.raises(ValueError, match=NOT_REPLAYED):
        timer.elapsed_ms()
    executable = capture.graph.instantiate()
    with pytest.raises(ValueError, match=NOT_REPLAYED):
        timer.elapsed_ms()
    executable.launch(stream)
    assert timer.elapsed_ms() >= 0


def test_event_of_record_node_raises_until_first_replay(stream, graph):
    start, end = cf.Event(timing=True).record(stream), cf.Event(timing=True)
    graph.add_record(end)
    for first, second in (start, end), (end, start):
        with pytest.raises(ValueError, match=NOT_REPLAYED):
            second.elapsed_ms(first)
    kit.run(graph, stream)
    assert end.elapsed_ms(start) >= 0


@pytest.mark.two_devices
def test_elapsed_ms_rejects_events_of_different_devices():
    start, end = (cf.Event(timing=True, device=i).record(cf.Stream(device=i)) for i in (1, 0))
    with pytest.raises(ValueError, match=r"start must be on device 0, got .* on device 1"):
        end.elapsed_ms(start)
