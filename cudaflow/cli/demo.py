"""Solve for the heat in a plate by Jacobi iteration, eagerly and as a graph."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import cudaflow as cf

SIZE = 64
TOLERANCE = np.float32(0.01)
TIMED_RUNS = 5

SOURCE = """
// Each inner point becomes the mean of its neighbours. `change` gets the largest step.
extern "C" __global__ void sweep(float* next, const float* last, float* change, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || y < 1 || x >= n - 1 || y >= n - 1) return;
    int i = y * n + x;
    next[i] = 0.25f * (last[i - n] + last[i + n] + last[i - 1] + last[i + 1]);
    atomicMax((int*)change, __float_as_int(fabsf(next[i] - last[i])));
}

extern "C" __global__ void judge(int* going, int* rounds, float* change, float tolerance) {
    *going = *change > tolerance;
    *rounds += 1;
    *change = 0;
}
"""


def cold_plate() -> NDArray[np.float32]:
    plate = np.zeros((SIZE, SIZE), "f4")
    plate[0] = 100
    return plate


def solve_with_numpy() -> tuple[NDArray[np.float32], int]:
    plate, rounds, change = cold_plate(), 0, np.inf
    while change > TOLERANCE:
        rounds, change = rounds + 1, 0
        for _ in range(2):
            mean = 0.25 * (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:])
            change = max(change, float(np.abs(mean - plate[1:-1, 1:-1]).max()))
            plate[1:-1, 1:-1] = mean
    return plate, rounds


class Solver:
    def __init__(self) -> None:
        self.stream = cf.Stream()
        self.start = cf.DeviceMemory.from_numpy(cold_plate())
        self.plate, self.spare = (cf.DeviceMemory((SIZE, SIZE), "f4") for _ in range(2))
        self.going, self.rounds = (cf.DeviceMemory(1, "i4") for _ in range(2))
        self.going_on_host = cf.PinnedMemory(1, "i4")
        change = cf.DeviceMemory.from_numpy(np.zeros(1, "f4"))
        sweep, judge = cf.Kernel(SOURCE, "sweep"), cf.Kernel(SOURCE, "judge")
        grid, block = (SIZE // 16, SIZE // 16), (16, 16)
        self.one_round = (
            sweep.bind(self.spare, self.plate, change, SIZE, grid=grid, block=block),
            sweep.bind(self.plate, self.spare, change, SIZE, grid=grid, block=block),
            judge.bind(self.going, self.rounds, change, TOLERANCE, grid=1, block=1),
        )

    def reset(self) -> None:
        self.stream.copy(self.plate, self.start)
        self.stream.copy(self.spare, self.start)
        self.stream.fill(self.going, 1)
        self.stream.fill(self.rounds, 0)

    def run_eagerly(self) -> None:
        """The host launches each round, and waits to learn whether there is another."""
        going = np.asarray(self.going_on_host)
        going[0] = 1
        self.reset()
        while going[0]:
            for launch in self.one_round:
                self.stream.launch(launch)
            self.stream.copy(self.going_on_host, self.going)
            self.stream.synchronize()

    def capture(self) -> cf.GraphExec:
        """The same loop, run by the GPU alone."""
        with self.stream.capture() as capture:
            self.reset()
            with self.stream.while_(self.going) as body:
                for launch in self.one_round:
                    body.launch(launch)
        return capture.graph.instantiate()

    def milliseconds(self, solve: Callable[[], None]) -> float:
        began = time.perf_counter()
        solve()
        self.stream.synchronize()
        return 1000 * (time.perf_counter() - began)


def run() -> int:
    if cf.SIMULATED:
        print("No GPU is in use: this runs on the simulator, so there are no times.")
    else:
        try:
            print(f"Running on {cf.Device().name}.")
        except cf.NoDeviceError:
            # The simulator is chosen at import, so it takes a new process.
            command = sys.executable, "-m", "cudaflow", "demo"
            return subprocess.call(command, env=os.environ | {"CUDAFLOW_SIMULATE": "1"})

    expected, rounds = solve_with_numpy()
    print(f"Jacobi solve of a {SIZE}x{SIZE} plate: NumPy takes {rounds} rounds of two sweeps.")
    solver = Solver()
    graph = solver.capture()
    ways: dict[str, Callable[[], None]] = {
        "eager loop": solver.run_eagerly,
        "graph": lambda: graph.launch(solver.stream),
    }
    times = []
    for name, solve in ways.items():
        solver.stream.fill(solver.plate, np.nan)
        solve()
        error = np.abs(solver.plate.to_numpy() - expected).max()
        taken = solver.rounds.to_numpy().item()
        right = error <= 1e-4 and taken == rounds
        verdict = "matches NumPy" if right else "WRONG"
        line = f"{name:>10}: {taken} rounds, largest error {error:.1g}, {verdict}"
        if right and not cf.SIMULATED:
            times.append(statistics.median(solver.milliseconds(solve) for _ in range(TIMED_RUNS)))
            line += f", {times[-1]:.2f} ms"
        print(line)
        if not right:
            return 1
    if times:
        print(f"The graph is {times[0] / times[1]:.1f} times as fast (median of {TIMED_RUNS}).")
    return 0
