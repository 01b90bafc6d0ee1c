"""What the benchmarks share: the cases, their timing, the peers, and the reports."""
