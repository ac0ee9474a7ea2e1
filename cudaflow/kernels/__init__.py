"""From CUDA C, a cubin or PTX to a loaded function whose signature is known."""
