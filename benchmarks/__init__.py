"""Benchmarks. They need a GPU, PyTorch, CuPy and cuda.core."""
