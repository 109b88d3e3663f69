"""Fitting the weights with which `evaluation/estimate.py` predicts accuracy from no labels.

Usage: python experiments/fit_agreement.py

The error is also given with each task left out of the fit in turn.
"""

import itertools

import conditions
import numpy as np
import suites
from measures import Fit
from scipy.optimize import least_squares

from fewshift.evaluation.estimate import measure_agreement, predict_accuracy
from fewshift.solvers.self_training import SelfTraining, SelfTrainingOptions

RUNS = [*itertools.product(suites.SITES, [conditions.keep_unchanged], (0, 3), range(100, 103))]
RUNS += itertools.product(suites.SITES, [conditions.randomize_features], (0, 3), [100])
RUNS += itertools.product(suites.OBJECTS[:5], [conditions.make_long_tailed], (0, 3), [100])


def observe_run(task, condition, shots, seed):
    rng = np.random.default_rng(seed)
    fit = Fit(case := condition(suites.make_case(task, shots, rng), rng))
    solver = SelfTraining(fit.data.problem, options := SelfTrainingOptions(), None)
    solution = solver.solve(fit.data.labels, options.rounds)
    agreement = measure_agreement(solution, solver.graph.neighbours)
    return agreement, case.classes, fit.is_correct(case.scored).mean()


def main():
    observations = itertools.starmap(observe_run, RUNS)
    agreement, class_counts, accuracy = map(np.array, zip(*observations, strict=True))
    tasks = np.array([run[0] for run in RUNS])

    def compute_errors(weights, rows):
        return predict_accuracy(agreement[rows], class_counts[rows], weights) - accuracy[rows]

    def fit_weights(rows):
        return least_squares(lambda w: compute_errors(w, rows), np.zeros(2)).x

    print("Weights:", (weights := fit_weights(tasks != "")).round(1))
    left_out = [compute_errors(fit_weights(tasks != task), tasks == task) for task in set(tasks)]
    for name, errors in [
        ("fitted", compute_errors(weights, tasks != "")),
        ("left out", np.concatenate(left_out)),
    ]:
        print(f"Mean absolute error, {name}: {100 * np.abs(errors).mean():.1f} points")


if __name__ == "__main__":
    main()
