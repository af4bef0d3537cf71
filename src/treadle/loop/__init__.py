"""The training loop, and the decisions that it takes between steps."""
