"""The one place that turns settings into objects, and runs them."""
