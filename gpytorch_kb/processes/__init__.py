"""Immutable Gaussian processes in the simulator's units. Each step takes a process and returns one."""
