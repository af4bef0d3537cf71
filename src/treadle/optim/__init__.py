"""Optimizers, schedules, loss scaling and moving averages."""
