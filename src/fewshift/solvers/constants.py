"""The default's tuning constants. `experiments/accuracy.py` has tables that vary each one."""

from typing import NamedTuple


class Constants(NamedTuple):
    # Embedding
    patch_share: float = 0.5  # of a point's squared norm
    variance_floor: float = 0.1  # added to each feature's variance, relative to the mean variance
    whitening_floor: float = 0.1  # axes with a larger share of the variance are damped
    mean_prior_count: float = 5  # images' worth of the source mean in the target mean
    # Ridge regression: variances, relative to a prior of 1 on each weight
    source_noise: float = 0.9
    target_noise: float = 0.3
    # Self-training
    logit_scale: float = 1.1  # the standard deviation of the scores, as logits
    sharpening: float = 2.6  # the inverse temperature of the pseudo-labels
    masking_class_count: float = 8  # at which the balancing and the hinge have half their strength
    supervised_share: float = 0.3  # of the final head
    source_only_weight: float = 0.75  # in the supervised part, beside 1 for the head with labels
    # Class proportions
    label_weight: float = 0.4  # of a label, in the likelihood and in the prior proportions
    imbalance_evidence: float = 1.0  # at which `balance` is halved
    excess_smoothing: float = 0.2  # bounds the scale of a nearly empty class's pseudo-labels
    bias_deviation: float = 0.8  # the prior standard deviation of a class's bias
    # Outliers
    outlier_ratio: float = 0.6  # of the similarity that is typical of the image's class
    rejection_ratio: float = 0.75  # of the 2% quantile of the nearest-neighbour similarity
    inlier_similarity: float = 0.55  # a correlation at which no image is rejected
    # Accuracy estimate: standard deviations
    offset_deviation: float = 1.0  # of the offset to the log odds of being correct
    new_group_deviation: float = 0.11  # of arcsin(√accuracy), from the target to new images


CONSTANTS = Constants()
