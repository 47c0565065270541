"""Products of products, as in the gradients of attention."""
