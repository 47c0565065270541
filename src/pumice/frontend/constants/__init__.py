"""A graph's stored tensors, and whatever depends on them alone, as recipes."""
