"""Running Slang, and reading and mending the SPIR-V that it gives."""
