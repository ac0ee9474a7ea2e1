"""One suite for both back ends: the GPU where there is one, and the simulator otherwise."""

import collections
import gc
import os
import sys

import pytest
from cuda.bindings import runtime

if "CUDAFLOW_SIMULATE" not in os.environ and runtime.cudaGetDeviceCount()[0]:
    os.environ["CUDAFLOW_SIMULATE"] = "1"

import hypothesis
import hypothesis.strategies

import cudaflow as cf
from cudaflow.ownership import Timeline, release
from cudaflow.resources import lanes
from cudaflow.runtime import BINDINGS_VERSION
from vetting import call_the_real_bindings_first

if cf.SIMULATED and runtime.cudaGetDeviceCount()[0]:
    call_the_real_bindings_first()

from frameworks import CuPy, Torch, warmed
from ledger import ledger

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

LOCK_TIMEOUT_SECONDS = 15
_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail unless a GPU runs the tests")


def pytest_configure(config):
    if config.getoption("--require-gpu") and cf.SIMULATED:
        raise pytest.UsageError("--require-gpu: there is no GPU, or CUDAFLOW_SIMULATE is set")


def pytest_report_header():
    back_end = "the simulator" if cf.SIMULATED else f"the GPU ({cf.Device().name})"
    return f"cudaflow runs on {back_end}, with cuda-bindings {BINDINGS_VERSION}"


def pytest_runtest_setup(item):
    met = {
        "gpu": not cf.SIMULATED,
        "simulator": cf.SIMULATED,
        "two_devices": cf.Device.count() > 1,
        "cuda13": BINDINGS_VERSION.startswith("13"),
    }
    for marker in item.iter_markers():
        if not met.get(marker.name, True):
            pytest.skip(f"needs {marker.name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[_FAILED] = item.stash.get(_FAILED, False) or report.failed
    return report


@pytest.fixture(autouse=True, scope="session")
def _initialized_hypothesis():
    """Its first run looks for its generator's referrers, and finds none after `gc.freeze()`."""
    hypothesis.given(hypothesis.strategies.none())(lambda _: None)()


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Going through PyTorch's heap at each collection would take a tenth of the suite's time."""
    gc.collect()
    gc.freeze()


def stop_if_lock_leaked(item):
    """End the session, because every later test would block until its timeout."""
    for lock in release._sweeping, *(timeline.lock for timeline in Timeline.everyone):
        if not lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            item.session.shouldfail = f"{item.nodeid} leaked a lock"
            pytest.fail(item.session.shouldfail)
        lock.release()


@pytest.fixture(autouse=True)
def _no_leaks(request):
    ledger.forget()
    yield
    stop_if_lock_leaked(request.node)
    if backend := sys.modules.get("cudaflow.torch._cuda.backend"):
        backend.create_backend.cache_clear()  # Its streams would last as long as the process.
    # pytest keeps the fixtures' values, and a failed test's locals.
    if request.node.funcargs is not None and not request.node.stash[_FAILED]:
        request.node.funcargs.clear()
        ledger.check()


@pytest.fixture
def stream():
    with cf.Stream() as stream:
        yield stream


@pytest.fixture
def other():
    with cf.Stream() as stream:
        yield stream


@pytest.fixture
def fresh_streams(monkeypatch):
    """No new stream is one that an earlier test lent to a library."""
    monkeypatch.setattr(lanes, "recycled", collections.defaultdict(list))


@pytest.fixture(params=[Torch, CuPy])
def library(request):
    return warmed(request.param())


@pytest.fixture
def torch():
    return warmed(Torch()).module


@pytest.fixture
def graph():
    with cf.Graph() as graph:
        yield graph
