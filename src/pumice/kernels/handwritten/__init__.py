"""Kernels whose bodies are given as text."""
