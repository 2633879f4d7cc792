"""Workloads for `trainmark io`: DLIO's keys, and reading them from files and presets."""
