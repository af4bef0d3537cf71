"""Seeing a run: its logs, its display, trackers and reports."""
