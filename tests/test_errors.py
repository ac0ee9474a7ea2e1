import pickle

import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import call, failure, rt

CODES = [code for code in rt.cudaError_t if int(code)]


def error_for(code):
    return failure(code, rt.cudaFree, "free", "a buffer")


@pytest.mark.parametrize("code", CODES, ids=lambda code: code.name)
def test_every_code_has_a_family(code):
    error = error_for(code)
    assert isinstance(error, cf.CudaError)
    assert type(error) is not cf.CudaError
    assert (error.code, error.name, error.call) == (int(code), code.name, "cudaFree")
    assert f"Could not free a buffer: cudaFree returned {code.name}" in str(error)


@pytest.mark.parametrize(
    ("name", "families", "advice"),
    [
        ("MemoryAllocation", (cf.OutOfMemoryError, MemoryError), "Close"),
        ("InvalidValue", (cf.InvalidValueError, ValueError), ""),
        ("NotSupported", (cf.NotSupportedError, NotImplementedError), ""),
        ("InsufficientDriver", (cf.NoDeviceError, RuntimeError), "CUDAFLOW_SIMULATE=1"),
        ("IllegalAddress", (cf.FatalDeviceError,), "restart"),
        ("StreamCaptureUnjoined", (cf.CaptureError, cf.CudaError), "wait"),
        ("GraphExecUpdateFailure", (cf.GraphUpdateError,), ""),
    ],
)
def test_families_and_advice(name, families, advice):
    error = error_for(getattr(rt.cudaError_t, f"cudaError{name}"))
    assert all(isinstance(error, family) for family in families)
    assert advice in str(error)


def test_every_error_derives_from_a_builtin_that_users_catch():
    errors = {getattr(cf, name) for name in cf.__all__ if name.endswith("Error")}
    for error in errors - {cf.CudaflowError}:
        assert issubclass(error, cf.CudaflowError)
        assert issubclass(error, (ValueError, RuntimeError, TimeoutError))


def test_errors_survive_the_trip_from_a_worker_process():
    error = pickle.loads(pickle.dumps(error_for(rt.cudaError_t.cudaErrorIllegalAddress)))
    assert (type(error), error.code, error.call) == (cf.FatalDeviceError, 700, "cudaFree")
    assert pickle.loads(pickle.dumps(cf.CompileError("failed", "line 3"))).log == "line 3"


def check_pickle_round_trip(error):
    error.add_note("a note")
    attributes = dict(vars(error))
    expected = attributes | ({"node": None} if isinstance(error, cf.GraphUpdateError) else {})
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        restored = pickle.loads(pickle.dumps(error, protocol))
        assert (type(restored), str(restored)) == (type(error), str(error))
        assert (restored.args, vars(restored)) == (error.args, expected)
    assert vars(error) == attributes


@pytest.mark.parametrize("name", [n for n in cf.__all__ if n.endswith(("Error", "Warning"))])
def test_exception_class_can_be_pickled(name):
    check_pickle_round_trip(getattr(cf, name)("a message"))


def test_error_of_every_code_can_be_pickled():
    for code in CODES:
        check_pickle_round_trip(error_for(code))


def test_raised_update_errors_are_pickled_without_their_node():
    x = kit.ints(0, 0)
    graph = kit.chain(x, 1)
    graph.add_fill(y := kit.ints(0, 0), 1)
    executable = graph.instantiate()
    for update in (
        lambda: executable.update(kit.chain(x, 1, 2, 3)),
        lambda: executable["1"].update(cooperative=True),
        lambda: executable.rebind(x, y),
    ):
        with pytest.raises(cf.GraphUpdateError) as caught:
            update()
        assert caught.value.reason
        assert caught.value.node is not None
        check_pickle_round_trip(caught.value)


def test_raised_errors_can_be_pickled(stream, graph):
    (closed := cf.Event()).close()
    foreign_node = cf.Graph().add_empty()
    for error_type, function in (
        (cf.ClosedError, closed.synchronize),
        (cf.LabelError, lambda: graph["missing"]),
        (cf.OwnershipError, lambda: graph.add_empty(after=foreign_node)),
        (cf.CompileError, lambda: cf.Kernel("not C++", "f")),
        (cf.BinaryError, lambda: cf.Kernel.from_binary(b"not a cubin", "f", "")),
        (cf.InvalidValueError, lambda: call("select device", 99, rt.cudaSetDevice, 99)),
        (TypeError, lambda: kit.add("not memory")),
    ):
        with pytest.raises(error_type) as caught:
            function()
        check_pickle_round_trip(caught.value)
    with kit.held(stream), pytest.raises(cf.WaitTimeoutError) as caught:
        stream.synchronize(timeout=0)
    check_pickle_round_trip(caught.value)


def test_a_failed_call_raises():
    with pytest.raises(cf.InvalidValueError, match=r"select device 99.*cudaErrorInvalidDevice"):
        call("select device", 99, rt.cudaSetDevice, 99)
