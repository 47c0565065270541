"""The `pumice` command. Whatever works on a saved file imports neither PyTorch nor the compiler."""
