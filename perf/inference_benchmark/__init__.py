"""The parts of perf/inference.py."""
