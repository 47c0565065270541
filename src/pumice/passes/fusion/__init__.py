"""The passes that make one kernel of several nodes."""
