"""Training: data from generated houses, the optimizer, the loop, and the demo that joins them."""
