"""IR to Slang to SPIR-V."""
