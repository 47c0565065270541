"""Reading and rewriting ATen graphs, whatever traced them."""
