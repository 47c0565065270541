"""What every kind of kernel is written with: the IR's expressions as Slang functions."""
