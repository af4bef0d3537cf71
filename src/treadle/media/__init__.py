"""Readers for the files that recipes train on. They return NumPy arrays and do not import torch."""
