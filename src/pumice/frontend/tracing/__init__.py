"""From a module and its examples to an exported program, with what export alone would miss."""
