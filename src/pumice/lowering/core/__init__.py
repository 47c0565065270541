"""What lowerings are written with: values, the builder, the registry, and the parts that several families share."""
