"""The compiler's output as plain data, and the description of the device it was made for."""
