"""Files, devices, memory, subprocesses and profiling."""
