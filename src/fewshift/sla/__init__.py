"""Source Label Adaptation (Yu & Lin, CVPR 2023), which can be combined with any method."""
