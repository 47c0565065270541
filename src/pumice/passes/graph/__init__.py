"""The passes that change which nodes there are, what they compute in, and their order."""
