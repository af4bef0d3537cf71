"""Commands that are made of several runs, or of none."""
