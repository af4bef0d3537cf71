"""Ready jobs, built on the public API alone."""
