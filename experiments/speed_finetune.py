"""The time of a finetuning iteration beside research code's: ResNet-34, 224 px, Art to Clipart.

    python experiments/speed_finetune.py OFFICE_HOME_IMAGES [fit's options as NAME=VALUE]

An iteration includes its share of the sweeps that come every 500. On a CPU, those are timed on a
part of the target. The weights are untrained, which changes no timing.
"""

import os
import sys
from statistics import median

import torch
from baselines.finetune import BATCH, Baseline
from machine import count_flops, describe_hardware, measure_seconds
from suites import DATA

from fewshift.data.reading import read_dataset
from fewshift.data.validation import validate_dataset
from fewshift.networks.hardware import release_memory
from fewshift.options.loading import load_settings
from fewshift.training import assembly
from fewshift.training.inference import Snapshot
from fewshift.utils.processes import SINGLE_PROCESS
from fewshift.workflow.learner import create_learner

INTERVAL = 500
PASSES = {"mme": 3, "cdac": 5}
LISTS = {
    "source": "labeled_source_images_Art.txt",
    "labeled": "labeled_target_images_Clipart_3.txt",
    "unlabeled": "unlabeled_target_images_Clipart_3.txt",
}


def main(root, options):
    options |= {role: DATA / "splits/office_home" / name for role, name in LISTS.items()}
    options |= {"root": root, "preset": "office-home", "warmup": 0}
    settings = load_settings(options)
    mode = create_learner(settings.learner).open_store(settings.encoder, with_weights=False)
    device, peak = mode.hardware.device, describe_hardware(mode.hardware)
    on_gpu = device.type == "cuda"
    task = validate_dataset(read_dataset(settings.inputs))
    target = len(task.sets["unlabeled"])
    timed_images = task.sets["unlabeled"] if on_gpu else task.sets["unlabeled"][:96]
    task = task.replace_sets({"unlabeled": timed_images})
    sweep_share = target / len(task.sets["unlabeled"]) / INTERVAL
    mode.add_images(task.get_images(*LISTS))
    image = torch.zeros(2, 3, 224, 224, device=device)
    forward = count_flops(lambda: mode.encoder.engine.backbone(image)) / 2

    print("| Method | Baseline | fewshift | Ratio | Share of peak | GPU memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for method, passes in PASSES.items():
        sets = ([(item.image.name, item.label or 0) for item in task.sets[r]] for r in LISTS)
        # On a CPU, loading in other processes would only take cores from the network.
        workers = (len(os.sched_getaffinity(0)) - 1) * on_gpu
        baseline = Baseline(method, *sets, len(task.classes), device, workers)
        theirs = iteration_seconds(
            baseline.iterate, baseline.evaluate_and_build_centres, sweep_share, device
        )
        del baseline

        work = forward * (3 * passes * BATCH + target / INTERVAL)
        for compiled in (False, True) if on_gpu else (False,):
            release_memory()
            variant = load_settings(options | {"method": method, "compile": compiled})
            actual, memory = time_fewshift(variant, task, sweep_share)
            print(
                f"| {method.upper()} + SLA{', --compile' * compiled} | {1000 * theirs:,.1f} ms | "
                f"{1000 * actual:,.1f} ms | {theirs / actual:.2f} | {work / actual / peak:.0%} | "
                f"{memory / 1e9:.1f} GB |",
                flush=True,
            )


def time_fewshift(settings, task, sweep_share):
    """Return the seconds per iteration, and the bytes of GPU memory in use."""
    learner = create_learner(settings.learner)
    mode = learner.open_store(settings.encoder, with_weights=False)
    trainer = assembly.build_trainer(learner._build_plan(task, mode), task, mode)
    trainer.method.train()

    def refresh():
        # Untrained weights leave classes empty, for which `pseudo_centres` would sweep again.
        snapshot = Snapshot(trainer.method, trainer.data, SINGLE_PROCESS)
        trainer.sla.corrector.centres = snapshot.unlabeled_centres(snapshot.unlabeled.predicted)

    duration = iteration_seconds(trainer.run_step, refresh, sweep_share, mode.hardware.device)
    return duration, torch.cuda.memory_reserved()


def iteration_seconds(iterate, sweep, sweep_share, device):
    """After a warm-up, the median of three stretches."""
    stretch = 50 if device.type == "cuda" else 1
    sweep()
    measure_seconds(iterate, device, stretch)
    step = median(measure_seconds(iterate, device, stretch) for _ in range(3))
    return step + sweep_share * measure_seconds(sweep, device)


if __name__ == "__main__":
    main(sys.argv[1], dict(word.split("=") for word in sys.argv[2:]))
