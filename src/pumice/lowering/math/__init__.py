"""Transcendental and special functions of real scalars, and the series that approximate them."""
