"""`python -m benchmarks [name ...]` prints Markdown tables for docs/performance.md."""

import argparse
import importlib
import importlib.metadata
import platform

import cudaflow as cf

NAMES = "calls", "device", "footprint", "awaiting", "analysis", "models", "guards"
PACKAGES = "cuda-bindings", "cuda-core", "cupy-cuda13x", "torch"

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="name", help=f"{', '.join(NAMES)}; all by default")
names = parser.parse_args().names or NAMES
if cf.SIMULATED or not set(names) <= set(NAMES):
    parser.error("this needs a GPU, and names from the list")

versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
print(f"{cf.Device().name}, Python {platform.python_version()}, {versions}")
for name in names:
    importlib.import_module(f"benchmarks.{name}").run()
