"""What a user can learn about a model or a set of images."""
