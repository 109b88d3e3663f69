"""Training on whole feature matrices, with no batches: the default and its baselines."""
