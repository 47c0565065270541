"""Matrix products, and so also convolutions and Fourier transforms."""
