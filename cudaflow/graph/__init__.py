"""Graphs, their nodes, and executables."""
