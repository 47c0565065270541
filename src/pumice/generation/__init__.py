"""Generating tokens: the cache, sampling and the loop. Nothing here knows an architecture or a library."""
