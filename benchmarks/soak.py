"""Threads that capture, launch, await, close and collect at random, checking every result."""

import argparse
import asyncio
import collections
import gc
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cudaflow as cf

from .timing import resident_bytes

SOURCE = """extern "C" __global__ void add(int* x, int n, int amount) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] += amount;
}"""


class Worker:
    def __init__(self, seed, kernel, shared):
        self.random, self.kernel, self.shared = random.Random(seed), kernel, shared
        self.stream, self.counts = cf.Stream(), collections.Counter()

    def add(self, x, amount):
        return self.kernel.bind(x, x.size, amount, grid=1, block=32)

    def capture(self, out):
        """An executable that sets `out` through buffers that only it holds, and the value."""
        stream, choose = self.stream, self.random
        amount, turns = choose.randrange(100), choose.randrange(3)
        with stream.capture(choose.choice(["global", "thread_local", "relaxed"])) as capture:
            scratch, left = cf.DeviceMemory(out.size, "i4"), cf.DeviceMemory(1, "i4")
            with stream.fork(2) as (a, b):
                a.fill(scratch, amount)
                b.fill(left, turns)
            if turns:
                with stream.while_(left) as body:
                    body.launch(self.add(scratch, 1))
                    body.launch(self.add(left, -1))
            if choose.random() < 0.1:
                gc.collect(0)
            if choose.random() < 0.05:
                raise KeyError
            stream.copy(out, scratch)
        return capture.graph.instantiate(), amount + turns

    async def round(self):
        choose = self.random
        kind = choose.choices([cf.DeviceMemory, cf.PinnedMemory], [20, 1])[0]
        out = kind(choose.choice([1, 100, 10_000]), "i4")
        step, expected = self.capture(out)
        stream = choose.choice([self.stream, self.shared])
        step.launch(stream)
        if choose.random() < 0.5:
            step.close()
        else:
            cycle = [step]
            cycle.append(cycle)
        with cf.DeviceMemory(out.size, "i4", stream=stream) as passing:
            stream.copy(passing, out)
            stream.launch(self.add(passing, 5))
            stream.copy(out, passing)
        if choose.random() < 0.1:
            self.stream = cf.Stream()
        await choose.choice([stream, stream.record()])
        self.counts["right" if np.all(out.to_numpy() == expected + 5) else "wrong"] += 1
        if choose.random() < 0.01:
            gc.collect()

    async def run(self, until):
        while time.monotonic() < until:
            try:
                await self.round()
            except KeyError:
                self.counts["abandoned"] += 1


def memory_in_use():
    """The host's and the device's, in MiB."""
    device = cf.Device().memory
    return resident_bytes() / 2**20, (device.total - device.free) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--threads", type=int, default=8)
    options = parser.parse_args()
    kernel, shared = cf.Kernel(SOURCE, "add"), cf.Stream()
    workers = [Worker(seed, kernel, shared) for seed in range(options.threads)]
    until = time.monotonic() + options.seconds
    with ThreadPoolExecutor(options.threads) as pool:
        runs = [pool.submit(asyncio.run, worker.run(until)) for worker in workers]
        for sixth in range(1, 7):
            time.sleep(options.seconds / 6)
            host, device = memory_in_use()
            print(f"{sixth}/6 of the way: host {host:.0f} MiB, device {device:.0f} MiB")
        for run in runs:
            run.result()
    counts = sum((worker.counts for worker in workers), collections.Counter())
    print(", ".join(f"{counts[name]} {name}" for name in ("right", "wrong", "abandoned")))
    return bool(counts["wrong"]) or not counts["right"]


if __name__ == "__main__":
    sys.exit(main())
