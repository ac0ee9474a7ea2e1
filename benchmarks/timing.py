"""Timing several sides in turn, and printing the results."""

import gc
import statistics
from pathlib import Path

ROUNDS = 9


class Timing(float):
    """A median, which prints with half the range of the middle rounds."""

    def __new__(cls, samples):
        timing = super().__new__(cls, statistics.median(samples))
        low, _, high = statistics.quantiles(samples, n=4)
        timing.spread = (high - low) / 2
        return timing

    def __str__(self):
        digits = 2 if self < 10 else 1 if self < 100 else 0
        return f"{self:,.{digits}f} ±{self.spread / self:.0%}"


def interleave(sides, rounds=ROUNDS):
    """Each side is a function that returns one sample. A first round warms up."""
    samples = {name: [] for name in sides}
    gc.collect()
    for _ in range(rounds + 1):
        for name, sample in sides.items():
            samples[name].append(sample())
    return {name: Timing(found[1:]) for name, found in samples.items()}


def on_device(stream, launch, times=10):
    """A side whose samples are the GPU's microseconds for each call of `launch`."""

    def sample():
        launch()
        with stream.timer() as timer:
            for _ in range(times):
                launch()
        return 1000 * timer.elapsed_ms() / times

    return sample


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
