"""Passes over the IR. Each is a function from a graph to a graph, and `pipeline` lists them in order."""
