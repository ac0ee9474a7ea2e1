import copy
import gc

import pytest
import torch
from programs import program

import cudaflow as cf
import kit
from cudaflow.torch import EagerFallbackWarning, SerialWarning, graphed
from ledger import ledger

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(*shape, device="cuda")


class Towers(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        layers = lambda: (torch.nn.Linear(64, 256), torch.nn.BatchNorm1d(256), torch.nn.ReLU())  # noqa: E731
        self.towers = torch.nn.ModuleList(
            torch.nn.Sequential(*layers(), torch.nn.Dropout(dropout), torch.nn.Linear(256, 8))
            for _ in range(4)
        )

    def forward(self, x):
        return torch.cat([tower(x) for tower in self.towers], 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_gives_eagers_results_from_parallel_branches(mode):
    net = Towers().cuda().eval()
    fast, inputs = graphed(net), [randn(16, 64) for _ in range(5)]
    with mode():
        results = [fast(x) for x in inputs]
        assert all(torch.equal(result, net(x)) for result, x in zip(results, inputs, strict=True))
    assert len(fast.graph.roots) == 4
    assert len(cf.profile(fast.graph).nodes) == len(fast.graph.nodes)


@pytest.mark.parametrize("spare_bytes", [0, 1 << 30])
@pytest.mark.parametrize("seed", range(6))
def test_random_programs_equal_the_serial_graph(seed, spare_bytes, monkeypatch):
    monkeypatch.setattr("cudaflow.torch._scheduler._SPARE_BYTES", spare_bytes)
    monkeypatch.setattr("cudaflow.torch._cuda.recording._measure_times", lambda *args: (0, 1))
    fn = program(seed, 60, 256)
    fast, serial = graphed(fn), graphed(fn, parallel=False)
    for _ in range(200):
        ours = randn(3, 256, 256)
        theirs = ours.clone()
        assert torch.equal(torch.stack(fast(*ours)), torch.stack(serial(*theirs)))
        assert torch.equal(ours, theirs)
    assert len(serial.graph.roots) == 1
    assert any(len(node.dependencies) > 1 for node in fast.graph)


@pytest.mark.parametrize("zero_first", [True, False])
def test_twenty_training_steps_give_eagers_losses(zero_first):
    def train(wrap):
        net = copy.deepcopy(original)
        optimizer = torch.optim.Adam(net.parameters(), 0.01, capturable=True)

        def step(x, y):
            if zero_first:
                optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(net(x), y)
            loss.backward()
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad()
            runs.append(1)
            return loss

        torch.manual_seed(1)
        runs.clear()
        wrappers[:] = [step := wrap(step)]
        losses = [step(randn(16, 64), randn(16, 32)).item() for _ in range(20)]
        return losses, net.towers[0][1].running_mean.tolist()

    original, runs, wrappers = Towers(dropout=0.2).cuda(), [], []
    assert train(lambda step: step) == train(graphed)
    assert len(runs) == 20
    assert wrappers[0].get_stats().replay_count == 19


def test_random_numbers_are_eagers_and_cannot_be_replayed_elsewhere(stream):
    def draws(fn):
        torch.manual_seed(3), own.manual_seed(4)
        return [fn(x).tolist() for _ in range(4)]

    def fn(x):
        return x + torch.rand_like(x) + torch.randn(4, device="cuda", generator=own)

    own, x, fast = torch.Generator("cuda"), randn(4), graphed(fn)
    assert draws(fast) == draws(fn)
    for use in fast.graph.instantiate, lambda: cf.Graph().add_child(fast.graph):
        with pytest.raises(cf.NotSupportedError, match="would repeat"):
            use()
    with pytest.raises(cf.NotSupportedError, match="would repeat"), stream.capture():
        fast(x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu().cuda(),
        lambda x: (x + 1, torch.cuda.current_stream().synchronize())[0],
    ],
)
def test_a_host_sync_names_the_line(fn):
    fast, x = graphed(fn, strict=True), randn(4)
    fast(x)
    with pytest.raises(cf.CaptureError, match=rf"test_on_gpu.py:{fn.__code__.co_firstlineno} "):
        fast(x)
    fast = graphed(torch.rand_like)
    assert len({fast(x)[0].item() for _ in range(4)} | {torch.rand_like(x)[0].item()}) == 5


def test_a_failed_capture_spoils_no_other_signature():
    def fn(x, wait):
        return (x + 1, wait and torch.linalg.inv(x.diag()))[0]  # It synchronizes in C++.

    fast, x = graphed(fn, strict=True), randn(4)
    fast(x, False), fast(x, False), fast(x, True)
    with pytest.raises(cf.CaptureError):
        fast(x, True)
    assert all(torch.equal(fast(y, False), y + 1) for y in (x[:2], x[:2], x[:2], x))


def test_an_exported_graph_holds_what_it_uses_and_autocast_picks_its_own(no_grad):
    table, x = [randn(64, 64)], torch.eye(64).cuda()
    expected, fast = table[0].clone(), graphed(lambda x: x @ table[0], borrow=True)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            assert fast(x).dtype == torch.bfloat16
        result = fast(x)
        assert result.dtype == torch.float32
    executable = fast.graph.instantiate()
    table.clear()
    gc.collect()
    bystanders = [torch.zeros(64, 64, device="cuda") for _ in range(8)]
    result.zero_()
    executable.launch(cf.Stream.wrap(torch.cuda.current_stream()))
    assert torch.equal(result, expected)
    assert not any(tensor.any() for tensor in bystanders)


def test_buckets_and_other_streams(no_grad):
    net = torch.nn.Linear(8, 8).cuda()
    fast = graphed(net, buckets=[4, 16])
    for rows in 3, 16, 1, 9, 4, 2:
        with torch.cuda.stream(torch.cuda.Stream()):
            x = randn(rows, 8)
            torch.testing.assert_close(fast(x), net(x))
    assert fast.get_stats().graph_count == 2


def test_a_kernel_that_bypasses_the_dispatcher_is_ordered_against_everything():
    def fn(x):
        a, b = x * 10 + 1, x * 10 + 3
        stream = cf.Stream.wrap(torch.cuda.current_stream())
        stream.delay(0.002)
        stream.launch(kit.digit(a.data_ptr(), 2))
        stream.launch(kit.digit(x.data_ptr(), 4))
        return a * 1, b * 1

    fast = graphed(fn, strict=True)
    for i in range(4):
        x = torch.full((1,), i, dtype=torch.int32, device="cuda")
        assert [t.item() for t in (*fast(x), x)] == [100 * i + 12, 10 * i + 3, 10 * i + 4]


def test_an_nccl_collective_is_captured(tmp_path):
    def fn(x):
        a, gathered = x + 1, torch.empty_like(x)
        dist.all_gather_into_tensor(gathered, a)
        dist.all_reduce(gathered)
        return gathered * 2 + x.neg()

    dist = torch.distributed
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    fast = graphed(fn, strict=True)
    try:
        found = [fast(torch.full((1,), float(i), device="cuda")).item() for i in range(4)]
    finally:
        del fast
        ledger.settled()  # NCCL waits for the graphs that use it to go.
        dist.destroy_process_group()
    assert found == [2.0, 3.0, 4.0, 5.0]


def test_a_greedy_decode_loop_stops_on_the_device(stream, no_grad):
    def step(token, position, tokens):
        token.copy_(following[token].argmax(-1))
        tokens.index_copy_(0, position, token)
        position += 1
        return (token != 0) & (position < len(tokens))

    def start():
        return torch.tensor([5]).cuda(), torch.tensor([0]).cuda(), torch.full((8,), -1).cuda()

    following = torch.eye(8).roll(-1, 1).cuda()
    fast, state, going = graphed(step), start(), torch.ones(1, dtype=torch.bool).cuda()
    with pytest.raises(cf.CaptureError, match="twice"), stream.capture():
        fast(*state)
    fast(*start()), fast(*start())
    with stream.capture() as capture, stream.while_(going):
        going.copy_(fast(*state))
    capture.graph.instantiate().launch(stream)
    assert state[2].tolist() == [4, 3, 2, 1, 0, -1, -1, -1]


@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_compiled_kernels_run_side_by_side_or_say_that_they_do_not(no_grad, monkeypatch):
    def fn(x, y):
        return (x @ x).relu() @ x, (y @ y).sigmoid() @ y

    monkeypatch.setattr("cudaflow.torch._cuda.recording._measure_times", lambda *args: (0, 1))
    fast, x, y = graphed(fn, compile=True), randn(64, 64), randn(64, 64)
    first = fast(x, y)
    assert all(map(torch.equal, fast(x, y), first))
    assert any("triton" in node.params.name for node in fast.graph)
    assert sum(not node.dependents for node in fast.graph) == len(fast.graph.roots) == 2
    monkeypatch.setattr("cudaflow.torch._cuda.inductor._find_launcher", lambda: None)
    blind = graphed(fn, compile=True)
    blind(x, y)
    with pytest.warns(SerialWarning, match="stay serial"):
        assert all(map(torch.equal, blind(x, y), first))


def test_library_call_that_synchronizes_falls_back(no_grad):
    fast, x = graphed(torch.linalg.inv), torch.eye(4).cuda() * 2
    with pytest.warns(EagerFallbackWarning, match="cannot be captured"):
        assert all(torch.equal(fast(x), x / 4) for _ in range(6))


def test_recurrent_dropout_follows_the_seed(no_grad):
    fast, x = graphed(torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda()), randn(6, 4, 8)
    with pytest.warns(EagerFallbackWarning, match="dropout state"):
        draws = [(torch.manual_seed(7), fast(x)[0])[1] for _ in range(4)]
    assert all(torch.equal(draw, draws[0]) for draw in draws)


def test_fft_plan_outlasts_the_cache(no_grad):
    fast, x = graphed(torch.fft.rfft, strict=True), randn(8, 1024)
    expected, _ = fast(x), fast(x)
    torch.backends.cuda.cufft_plan_cache.clear()
    torch.fft.rfft(randn(8, 7001))
    assert torch.equal(fast(x), expected)


def test_memory_returns_after_offloading_and_clearing(no_grad):
    model, x = torch.nn.Linear(4096, 4096, device="cuda"), randn(4, 4096)
    fast = graphed(model, strict=True)
    fast(x), fast(x)
    before = torch.cuda.memory_allocated()
    model.cpu()
    assert before - torch.cuda.memory_allocated() >= 64 << 20
    fast = graphed(lambda x: x.repeat(4096, 1).sum(), strict=True)
    fast(x), fast(x)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    fast.clear_cache()
    assert before - torch.cuda.memory_reserved() >= 256 << 20


def test_graphed_functions_on_branches_of_a_capture_are_serialized(stream, no_grad):
    pairs = [(randn(64, 65536), randn(65536, 64)) for _ in range(3)]
    fast, actual = graphed(torch.mm), []
    expected = [fast(*pair) for pair in pairs]
    with stream.capture() as capture, stream.fork(len(pairs)) as branches:
        for pair, branch in zip(pairs, branches, strict=True):
            with branch.current():
                actual.append(fast(*pair))
    capture.graph.instantiate().launch(stream)
    stream.synchronize()
    assert all(map(torch.equal, actual, expected))
