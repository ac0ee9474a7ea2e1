"""Threads that share resources get right results or typed errors, and never a crash."""

import contextlib
import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaflow as cf
import kit
from kit import add, in_threads, ints, read


@pytest.fixture(autouse=True)
def _switch_often():
    kit.kernel("add")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_share_a_stream_a_kernel_and_an_executable(stream):
    def work():
        own, amount = ints(0), next(amounts)
        for _ in range(100):
            stream.launch(kit.kernel("add"), own, amount, grid=1, block=1)
            step.launch(stream)
        return read(own) == 100 * amount

    shared, amounts = ints(0), itertools.count(1)
    step = cf.Graph().add_kernel(add(shared)).graph.instantiate()
    assert all(in_threads(4, work))
    assert read(shared) == 400


def test_threads_edit_one_graph(stream, graph):
    def work():
        kept = None
        for _ in range(40):
            kept, spare = graph.add_kernel(add(x), after=kept), graph.add_kernel(add(x, 1000))
            graph.add_edge(kept, spare)
            graph.clone().snapshot()
            graph.remove(spare)

    x = ints(0)
    in_threads(4, work)
    kit.run(graph, stream)
    assert (read(x), len(graph.roots), len(graph.edges)) == (160, 4, 156)


def test_one_thread_closes_what_others_are_using():
    def work():
        rng, uses = random.Random(next(seeds)), 0
        for _ in range(300):
            x, stream, event, graph, step = current = shared[0]
            with contextlib.suppress(cf.ClosedError):
                if rng.random() < 0.1:
                    shared[0] = fresh()
                    rng.choice(current).close()
                stream.launch(add(x))
                step.launch(stream)
                step["1"].args[0] = x
                graph.add_record(event).dependents  # noqa: B018
                stream.record(event).synchronize()
                uses += read(x) > 0
        return uses

    def fresh():
        graph = kit.chain(x := ints(0), 1)
        graph["1"].update(add(x))
        return x, cf.Stream(), cf.Event(), graph, graph.instantiate()

    shared, seeds = [fresh()], itertools.count()
    assert all(in_threads(4, work))


def test_a_short_soak():
    done = kit.command("-m", "benchmarks.soak", "--seconds", 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert "0 wrong" in done.stdout


def test_a_copy_that_blocks_does_not_lock_others_out_of_the_stream(stream):
    x, out = ints(3), np.zeros(1, "i4")
    with ThreadPoolExecutor(1) as pool, kit.held(stream):
        pool.submit(stream.copy, out, x)
        time.sleep(0.02)
        with pytest.raises(TimeoutError):
            stream.synchronize(timeout=0.01)
    assert out[0] == 3
