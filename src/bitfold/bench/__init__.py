"""Benchmarks. Each module's `run` returns a result that can be written as JSON."""
