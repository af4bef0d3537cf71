"""Which examples a step trains on, and how they become batches."""
