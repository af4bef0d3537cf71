"""One optimizer step, one evaluation pass, and the plan that says how to run them."""
