"""Seeded programs that are built to provoke the compiler's passes, judged by eager PyTorch."""
