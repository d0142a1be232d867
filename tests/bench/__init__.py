"""Benchmarks: the product beside PyTorch, on one GPU."""
