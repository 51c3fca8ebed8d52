"""Benchmarks. Each module's `run` returns a result that can be written as JSON."""

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
