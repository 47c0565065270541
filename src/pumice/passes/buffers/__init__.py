"""The passes that decide where tensors lie: in place or apart, in what order, and in which binding or image."""
