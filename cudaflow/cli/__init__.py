"""The commands of `python -m cudaflow`."""
