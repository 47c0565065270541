"""From a model, an exported program or a file to functional ATen graphs."""
