"""What can only be seen from outside a process: start, fork, faults and exit."""

import contextlib
import functools
import itertools
import os
import signal
import sys
import textwrap
import threading

import pytest

import cudaflow as cf
import kit
from cudaflow.ownership import release
from cudaflow.runtime import rt
from kit import NO_GPU, command, python


def test_with_no_gpu_importing_works_and_the_first_use_says_what_to_do():
    script = """
        for make in cf.Stream, cf.Event, cf.Graph, cf.Device, ints, lambda: kernel("add"):
            try:
                make()
            except cf.NoDeviceError as error:
                print("CUDAFLOW_SIMULATE=1" in str(error))
    """
    assert python(script, **NO_GPU).split() == ["True"] * 6


def test_with_no_nvrtc_the_error_names_the_extra(monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so was not found")

    monkeypatch.setattr("cudaflow.runtime.nvrtc.nvrtcVersion", missing)
    with pytest.raises(cf.CompileError, match=r"NVRTC.*not installed.*cu1[23] extra"):
        cf.Kernel(kit.SOURCE, "add")


@pytest.mark.parametrize("version", ["12.9.6", "13.0.3", "13.2.0", "14.0.0"])
def test_unsafe_bindings_are_refused_at_import(version):
    done = command("-c", f"import cuda.bindings as b; b.__version__ = {version!r}; import cudaflow")
    assert f"ImportError: cudaflow cannot use cuda-bindings {version}" in done.stderr


def test_exit_with_live_objects_and_queued_callbacks_is_silent():
    script = """
        stream, x, pinned = cf.Stream(), ints(0), cf.PinnedMemory(4)
        graph = chain(x, 1)
        graph.add_call(lambda: print("replayed", flush=True))
        cycle = [graph.instantiate(), cf.Event(), cf.ManagedMemory(4)]
        cycle.append(cycle)
        stream.delay(0.2)
        cycle[0].launch(stream)
        stream.call(lambda: print("called", flush=True))
        open_capture = cf.Stream().capture().__enter__()
    """
    assert python(script).split() == ["replayed", "called"]


def test_exit_waits_for_a_release_on_another_thread():
    """JAX drops arrays on its own threads. Python ends those at exit, which aborts C++ code."""
    script = """
        import threading, time
        from cudaflow.runtime import rt
        free, has_begun, held = rt.cudaFree, threading.Event(), [ints(0)]

        def slowly(address):
            has_begun.set()
            time.sleep(0.1)
            print("freed")
            return free(address)

        rt.cudaFree = slowly
        threading.Thread(target=held.clear, daemon=True).start()
        has_begun.wait()
    """
    assert python(script) == "freed"


def test_exit_ends_a_daemon_thread_that_keeps_queueing_callbacks():
    script = """
        import threading
        stream, has_begun = cf.Stream(), threading.Event()

        def feed():
            previous = stream.record()
            while True:
                stream.delay(0.02)
                stream.call(has_begun.set)
                previous, earlier = stream.record(), previous
                earlier.synchronize()

        threading.Thread(target=feed, daemon=True).start()
        print(has_begun.wait())
    """
    assert python(script) == "True"


def test_exit_handlers_can_use_everything_and_finalizers_get_errors():
    script = """
        import atexit, queue, threading

        @atexit.register
        def late():
            print("closing", flush=True)
            graph.instantiate()
            jobs.put(lambda: print("called", flush=True))
            jobs.join()

        import cudaflow as cf
        stream, graph, jobs = cf.Stream(), cf.Graph(), queue.Queue()

        def work():
            job = jobs.get()
            stream.delay(0.1)
            stream.call(job)
            jobs.task_done()

        class Last:
            def __del__(self):
                for use in lambda: cf.DeviceMemory(1 << 44), lambda: stream.call(int):
                    try:
                        use()
                    except cf.CudaflowError as error:
                        print(type(error).__name__)

        atexit.register(id, Last())
        threading.Thread(target=work, daemon=True).start()
        graph.add_alloc(4)
        stream.delay(0.1)
        stream.call(lambda: print("pending", flush=True))
        graph.instantiate().launch(stream)
    """
    done = command("-c", textwrap.dedent(script))
    said = ["pending", "closing", "called", "OutOfMemoryError", "NotPermittedError"]
    assert (done.stdout.split(), done.stderr) == (said, "")


def test_exit_waits_for_our_callback_in_another_librarys_graph():
    script = """
        from test_protocols import foreign_capture, rt
        with foreign_capture(stream := cf.Stream()) as theirs:
            stream.delay(0.2)
            stream.call(lambda: print("called", flush=True))
        rt.cudaGraphLaunch(theirs[0], stream.handle)
    """
    assert python(script) == "called"


def test_a_forked_child_is_told_to_use_spawn():
    script = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        stream, x, step = cf.Stream(), ints(1), cf.Graph().instantiate()
        if not os.fork():
            for use in x.to_numpy, stream.synchronize, cf.Event, lambda: step.launch(stream):
                try:
                    use()
                except cf.NoDeviceError as error:
                    print("spawn" in str(error), flush=True)
            x.close()
            raise SystemExit
        print(os.wait()[1], read(x))
    """
    assert python(script).split() == ["True"] * 4 + ["0", "1"]


def test_a_faulting_kernel_is_fatal_and_cleanup_stays_quiet():
    script = """
        stream, x, pinned = cf.Stream(), ints(0), cf.PinnedMemory(4)
        step = chain(x, 1).instantiate()
        stream.launch(add(None))
        for use in stream.synchronize, x.to_numpy, lambda: ints(0):
            try:
                use()
            except cf.FatalDeviceError as error:
                print(error.code, "must restart" in str(error))
        for resource in stream, x, pinned, step:
            resource.close()
        cf.ownership.drain()
    """
    assert python(script).split() == ["700", "True"] * 3


def test_ctrl_c_interrupts_a_wait(stream):
    with kit.held(stream):
        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1))
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            stream.synchronize()
        signal.signal(signal.SIGUSR1, previous)
    stream.synchronize()


def interrupted(wait, step):
    """Whether `wait` got as far as its `step`th chance to see Ctrl-C, which it then did."""
    steps = itertools.count()

    def interrupt(frame, event, arg):
        module = frame.f_globals.get("__name__", "")
        is_polling = module.startswith("cudaflow.ownership") and event in ("call", "c_return")
        # Closing a generator looks like a call here, but handles no signal.
        if is_polling and frame.f_code.co_name != "<genexpr>" and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        wait()
    except KeyboardInterrupt:
        return True
    except cf.WaitTimeoutError:
        return False
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("for_memory", [False, True])
def test_ctrl_c_at_any_point_of_a_wait_loses_nothing(stream, for_memory):
    def wait():
        release.try_drain(bool, bool) if for_memory else stream.synchronize(timeout=0)

    timeline = stream._open().timeline
    with kit.held(stream):
        with pytest.raises(cf.WaitTimeoutError):
            stream.synchronize(timeout=0.02)  # By now the callback is running.
        with kit.ints(0) as x:
            stream.fill(x, 1)
        # In threads, since an interrupt as `__exit__` begins leaves one's capture mode relaxed.
        for step in itertools.count():
            was_interrupted = kit.in_thread(functools.partial(interrupted, wait, step))
            assert timeline.lock.acquire(timeout=20)
            timeline.lock.release()
            assert timeline in release.ticks_of(lambda native: native.calls_python)
            if not was_interrupted:
                break
    assert step > 5
    stream.synchronize()


def test_ctrl_c_at_any_point_of_a_wait_loses_no_work():
    """The simulator runs the work inside the wait."""
    script = """
        import itertools, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        stream, x = cf.Stream(), ints(0)
        step = cf.Graph()
        step.add_kernel(add(x), after=step.add_kernel(add(x)))
        step = step.instantiate()

        def interrupt(frame, event, arg):
            is_inside = frame.f_globals["__name__"].endswith(("scheduler", "timeline"))
            if is_inside and event in ("call", "c_return") and next(chances) == launches:
                signal.raise_signal(signal.SIGINT)

        for launches in itertools.count(1):
            step.launch(stream)
            chances = itertools.count(1)
            try:
                sys.setprofile(interrupt)
                stream.synchronize(timeout=5)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                stream.synchronize(timeout=5)
        cf.ownership.drain()
        cf.PinnedMemory(1).close()  # Freeing it waits for all work on the device.
        cf.ownership.drain()
        print(launches > 5, read(x) == 2 * launches)
    """
    assert python(script) == "True True"


@pytest.mark.parametrize(
    "name",
    [
        "cudaThreadExchangeStreamCaptureMode",
        pytest.param("cudaSetDevice", marks=pytest.mark.two_devices),
    ],
)
def test_ctrl_c_leaves_the_threads_device_and_capture_mode_alone(name, monkeypatch):
    function, thread, calls = getattr(rt, name), threading.current_thread(), []

    def interrupting(*args):
        result = function(*args)
        if threading.current_thread() is thread and calls and calls.pop():
            raise KeyboardInterrupt
        return result

    default = rt.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal
    last = cf.Device.count() - 1
    x, stream = kit.ints(7, device=last), cf.Stream(device=last)
    monkeypatch.setattr(rt, name, interrupting)
    for step in itertools.count():
        calls[:] = [True] + [False] * step
        with contextlib.suppress(KeyboardInterrupt):
            x.to_numpy()
            stream.fill(x, 0)
        is_past_the_last = bool(calls)
        calls.clear()
        assert rt.cudaGetDevice()[1] == 0
        assert rt.cudaThreadExchangeStreamCaptureMode(default)[1] == default
        stream.synchronize()
        if is_past_the_last:
            break
    assert step >= 2  # On the way in, and on the way out.


class TestCommands:
    def test_info(self):
        lines = command("-m", "cudaflow", "info").stdout
        assert f"0: {cf.Device().name}, compute capability" in lines
        assert ("simulator" in lines) == cf.SIMULATED

    def test_info_says_what_is_missing(self):
        done = command("-m", "cudaflow", "info", **NO_GPU)
        assert (done.returncode, done.stderr) == (0, "")
        assert "devices   MISSING" in done.stdout

    def test_the_demo_without_a_gpu_says_so_and_prints_no_times(self):
        done = command("-m", "cudaflow", "demo", **NO_GPU)
        assert (done.returncode, done.stdout.count("matches NumPy")) == (0, 2)
        assert done.stdout.startswith("No GPU")
        assert " ms" not in done.stdout

    @pytest.mark.gpu
    def test_the_demo_on_a_gpu(self):
        done = command("-m", "cudaflow", "demo")
        assert (done.returncode, done.stdout.count("matches NumPy, ")) == (0, 2)

    def test_require_gpu_fails_without_one(self):
        done = command("-m", "pytest", "--require-gpu", "--collect-only", CUDAFLOW_SIMULATE="1")
        assert done.returncode
        assert "there is no GPU" in done.stderr
