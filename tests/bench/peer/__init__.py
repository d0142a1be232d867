"""The PyTorch trainers that the benchmarks compare with. Their weights are random."""
