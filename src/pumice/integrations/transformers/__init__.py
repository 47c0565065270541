"""Language models of the `transformers` library, from its checkpoints and from GGUF files."""
