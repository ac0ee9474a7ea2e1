"""The simulator under fork() and SIGINT."""

import pytest

import kit

pytestmark = pytest.mark.simulator


def test_child_forked_after_import_runs_callbacks():
    script = """
        import os, threading
        print(threading.active_count(), flush=True)
        if child_pid := os.fork():
            print(os.waitpid(child_pid, 0)[1])
        stream, x = cf.Stream(), ints(0)
        stream.launch(add(x, 7))
        stream.call(lambda: print("called", flush=True))
        stream.synchronize(timeout=20)
        print(read(x), flush=True)
    """
    assert kit.python(script).split() == ["1", "called", "7", "0", "called", "7"]


def test_sigint_at_any_point_of_a_runtime_call_releases_lock_and_thread():
    script = """
        import itertools, signal, sys, threading
        from cudaflow.runtime import barred, rt
        from cudaflow.runtime.simulator import api
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream = cf.Stream()
        handle, may_finish = stream.handle, threading.Event()

        def send_sigint(frame, event, arg):
            # CPython runs signal handlers when a function starts and when a C function returns.
            if event in ("call", "c_return") and next(event_indices) == interrupt_index:
                may_finish.set()
                signal.raise_signal(signal.SIGINT)

        # The callback blocks until the signal, so these indices cover several polling rounds.
        for interrupt_index in range(200):
            may_finish.clear()
            stream.call(may_finish.wait)
            event_indices = itertools.count()
            try:
                sys.setprofile(send_sigint)
                rt.cudaStreamSynchronize(handle)
            except KeyboardInterrupt:
                sys.setprofile(None)
            else:
                raise AssertionError("SIGINT was lost")
            assert threading.get_ident() not in barred
            assert api.lock.acquire(timeout=20)
            api.lock.release()
            stream.synchronize(timeout=20)
        print(read(ints(7)))
    """
    assert kit.python(script) == "7"
