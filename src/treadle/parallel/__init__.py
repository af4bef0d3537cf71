"""Several ranks: starting them, and sharing a step among them."""
