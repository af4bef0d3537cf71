"""Readers for the files that recipes train on, and the cache that holds what they decode."""
