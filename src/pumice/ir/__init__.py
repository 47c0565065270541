"""The loop IR: integer index expressions, scalar expressions over loads, and the graph of kernels-to-be."""
