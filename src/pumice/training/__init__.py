"""A step of training as one program: the loss, its gradients and the optimizer, with all that they change as state."""
