"""The detector of small defects: a score for each patch, learnt from image labels alone."""
