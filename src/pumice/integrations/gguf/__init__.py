"""GGUF files as `transformers` models: their metadata as a configuration, and their tensors as a state dict."""
