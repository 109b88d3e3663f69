"""Estimate the training time by timing a few real steps."""

from dataclasses import replace
from functools import partial

from fewshift.data.dataset import Dataset
from fewshift.options.inputs import ROLES
from fewshift.training.assembly import build_trainer
from fewshift.training.modes import Mode
from fewshift.training.plan import TrainingPlan
from fewshift.utils.progress import suppress_progress
from fewshift.utils.timing import time_call


def time_steps(plan: TrainingPlan, task: Dataset, mode: Mode) -> float:
    """Return the estimated seconds for all steps. The first source image must be prepared."""
    # Step time does not depend on image content, so fill every batch with one repeated image.
    example, max_batch_size = task.sets["source"][0], max(plan.batch_sizes)
    sets = {role: [example] * min(len(task.sets[role]), max_batch_size) for role in ROLES}
    sets |= {"validation": [], "unlabeled": [example] * max_batch_size}
    with suppress_progress(), mode.hardware.fork_rng():
        trainer = build_trainer(replace(plan, sla=False), replace(task, sets=sets), mode)
        trainer.method.train()
        pretraining_steps = trainer.method.pretraining_steps
        phases = [(1 - pretraining_steps, pretraining_steps), (1, plan.steps)]
        return sum(
            step_count
            * time_call(partial(trainer.take_step, first_step), wait=trainer.losses.flush)
            for first_step, step_count in phases
            if step_count
        )


def count_inference_images(plan: TrainingPlan, task: Dataset, monitored: bool) -> int:
    """Return the total number of images in the run's inference passes.

    If `monitored` is True, each evaluation includes a pass over the unlabelled set.
    """
    sizes = {role: len(task.sets[role]) for role in ROLES}
    evaluation_count = plan.steps // plan.validation_interval
    refresh_count = (1 + (plan.steps - plan.warmup) // plan.interval) * (
        plan.sla and plan.alpha > 0
    )
    unlabeled_image_count = sizes["unlabeled"] * (
        1 + max(refresh_count, evaluation_count * monitored)
    )
    return unlabeled_image_count + sizes["test"] + sizes["validation"] * evaluation_count
