"""Checkpoints: their format, the store that writes them, and weights from other places."""
