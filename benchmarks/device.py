"""What the GPU does: the bandwidth of copies, and a loop that stays on the device."""

import time

import cupy
import numpy as np
import torch
from cuda.bindings import runtime as rt

import cudaflow as cf
from cudaflow.cli.demo import Solver

from .timing import heading, interleave, on_device, row


def copies():
    stream, kind, their_stream = (
        cf.Stream(),
        rt.cudaMemcpyKind.cudaMemcpyDefault,
        torch.cuda.Stream(),
    )
    shared, handle = cf.Stream.wrap(their_stream), their_stream.cuda_stream
    here, there, host = (
        make(1 << 30) for make in (cf.DeviceMemory, cf.DeviceMemory, cf.PinnedMemory)
    )
    # Memory that PyTorch has seen is ordered with it, so it has its own.
    theirs = {m: torch.empty(1 << 30, dtype=torch.uint8, device="cuda") for m in (here, there)}
    theirs[host] = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)

    def sides(target, source, size):
        dst, src, to, of = (m[:size] for m in (target, source, theirs[target], theirs[source]))
        raw = dst.handle, src.handle, size, int(kind), handle
        return {
            "cudaflow": on_device(stream, lambda: stream.copy(dst, src), 3),
            "bindings": on_device(shared, lambda: rt.cudaMemcpyAsync(*raw[:3], kind, handle), 3),
            "CuPy": on_device(shared, lambda: cupy.cuda.runtime.memcpyAsync(*raw), 3),
            "PyTorch": on_device(shared, lambda: to.copy_(of, non_blocking=True), 3),
        }

    heading("Copies, in µs", "", *sides(here, there, 1), "cudaflow's bandwidth")
    ways = {"on the device": (here, there), "up": (here, host), "down": (host, here)}
    for name, ends in ways.items():
        for mib in 1, 64, 1024:
            with torch.cuda.stream(their_stream):
                found = interleave(sides(*ends, mib << 20), rounds=3)
            share = found["bindings"] / found["cudaflow"]
            row(f"{mib:,} MiB {name}", *found.values(), f"{share:.1%}")


def loop():
    solver = Solver()
    stream, on_the_device, going = solver.stream, solver.capture(), np.asarray(solver.going_on_host)
    with stream.capture() as capture:
        for launch in solver.one_round:
            stream.launch(launch)
        stream.copy(solver.going_on_host, solver.going)
    one_round = capture.graph.instantiate()

    def checked_by_the_host():
        solver.reset()
        going[0] = 1
        while going[0]:
            one_round.launch(stream)
            stream.synchronize()

    def side(solve):
        def sample():
            began = time.perf_counter()
            solve()
            stream.synchronize()
            return 1e6 * (time.perf_counter() - began) / solver.rounds.to_numpy().item()

        return sample

    ways = {
        "`while_`": lambda: on_the_device.launch(stream),
        "replay and check on the host": checked_by_the_host,
        "eager": solver.run_eagerly,
    }
    found = interleave({name: side(solve) for name, solve in ways.items()})
    heading("An iteration of the demo's solver, in µs", *found)
    row(*found.values())


def run():
    copies()
    loop()
