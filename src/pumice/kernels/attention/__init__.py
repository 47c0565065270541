"""Attention, in registers or on the matrix units."""
