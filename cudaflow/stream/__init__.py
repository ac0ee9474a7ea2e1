"""Streams, and the blocks that they open: captures, forks, timers and conditionals."""
