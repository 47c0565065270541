"""Recurrent layers as one kernel for all of time."""
