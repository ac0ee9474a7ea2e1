"""Host tensors in a capture. The meta device stands for the GPU."""

import pytest
import torch
from cpu_backend import Tape

from cudaflow.torch._fallback import NotReplayable
from cudaflow.torch._read_set import ReadSet
from cudaflow.torch._tracer import Tracer

DEVICE = torch.device("meta")


class UploadingTape(Tape):
    def __init__(self):
        super().__init__()
        self.uploads = []

    def call_operator(self, operator, args, kwargs):
        return operator(*args, **kwargs)

    def upload(self, tensor):
        self.uploads.append(tensor.tolist())
        return tensor.to(DEVICE)


def trace(function, host):
    """Return the uploaded values, and the number of guards on the contents of `host`."""
    tape, state, x = UploadingTape(), ReadSet(True), torch.ones(2, device=DEVICE)
    state.mark_old(host, "host")
    with Tracer(tape, tape, 8, DEVICE, state, {}).trace(False):
        function(x, host)
    return tape.uploads, len(state.accesses)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, host: host.to(DEVICE), ([[1, 0]], 1)),
        (lambda x, host: x.copy_(host + 1), ([[2, 1]], 1)),
        (lambda x, host: x[host], ([[1, 0]], 1)),
        (lambda x, host: x * host[0], ([], 1)),
        (lambda x, host: x * host[0].item(), ([], 1)),
        (lambda x, host: torch.arange(3).add_(1).to(DEVICE), ([[1, 2, 3]], 0)),
        (lambda x, host: torch.tensor([4]).to(DEVICE), ([[4]], 0)),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_host_values_become_guarded_constants(function, expected, mode):
    with mode():
        assert trace(function, torch.tensor([1, 0])) == expected


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, host: host.add_(1), "changes `host` on the host"),
        (lambda x, host: host[:1].zero_(), "on the host"),
        (lambda x, host: torch.rand(2), "random numbers on the host"),
        (lambda x, host: torch.rand_like(x, device="cpu"), "random numbers on the host"),
        (lambda x, host: torch.ops.prims.neg(host), "runs prims.neg.default on the host"),
        (lambda x, host: x.cpu(), "from the device to the host"),
        (lambda x, host: host.copy_(x), "from the device to the host"),
    ],
)
def test_host_effects_are_stopped_before_they_happen(function, reason):
    host, random_state = torch.tensor([1, 0]), torch.get_rng_state()
    with pytest.raises(NotReplayable, match=reason):
        trace(function, host)
    assert host.tolist() == [1, 0]
    assert torch.equal(torch.get_rng_state(), random_state)
