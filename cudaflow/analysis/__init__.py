"""What follows from knowing what each node reads and writes: races, parallel graphs, profiles."""
