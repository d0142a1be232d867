"""Holds the trainer, seen from outside, to transformers, PEFT and torch."""
