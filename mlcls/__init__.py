"""Heads, losses and metrics for multi-label and fine-grained image classification."""

__version__ = "0.1.0"
