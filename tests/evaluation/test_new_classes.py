import numpy as np

from tests.solvers.synthetic import SyntheticDomains, concatenate_sets, fit


def list_likely_rows(data):
    """Return the indices in the unlabelled set of each likely new class."""
    candidates = fit(data, assess=True).results.new_class_candidates
    return [{int(path.split()[1]) for path in each.paths} for each in candidates if each.likely]


def test_withheld_class_is_found_until_it_is_labelled():
    domains = SyntheticDomains(classes=5, drift=0.5, noise=1)
    labeled = domains.sample_target([3, 3, 3, 3, 0])
    known, new = domains.sample_target([40, 40, 40, 40, 0]), domains.sample_target([0, 0, 0, 0, 30])
    features, labels = domains.source
    domains.source = features[labels < 4], labels[labels < 4]
    unlabeled = concatenate_sets(new, known)
    assert list_likely_rows(domains.make_dataset(labeled, known)) == []
    assert list_likely_rows(domains.make_dataset(labeled, unlabeled)) == [set(np.arange(30))]
    labeled = concatenate_sets(labeled, domains.sample_target([0, 0, 0, 0, 3]))
    assert list_likely_rows(domains.make_dataset(labeled, unlabeled)) == []
