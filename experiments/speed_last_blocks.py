"""Time a finetuning step with and without `--last-blocks`: MME with SLA, 224 px.

python experiments/speed_last_blocks.py
"""

from statistics import median

from machine import measure_seconds
from suites import DATA

from fewshift.data.reading import read_dataset
from fewshift.data.validation import validate_dataset
from fewshift.options.loading import load_settings
from fewshift.training import assembly
from fewshift.workflow.learner import create_learner

BACKBONES = ["vit_small_patch14_dinov2.lvd142m", "resnet34.tv_in1k"]
SITE = DATA / "sites/waste"


def measure_step_seconds(backbone, last_blocks):
    sets = {"source": SITE / "source", "labeled": SITE / "target", "unlabeled": SITE / "source"}
    settings = load_settings(
        sets | {"mode": "finetune", "backbone": backbone, "last_blocks": last_blocks, "warmup": 0}
    )
    learner = create_learner(settings.learner)
    dataset = validate_dataset(read_dataset(settings.inputs))
    dataset = dataset.replace_sets({role: examples[:24] for role, examples in dataset.sets.items()})
    (mode := learner.open_store(settings.encoder)).add_images(dataset.get_images(*sets))
    trainer = assembly.build_trainer(learner._build_plan(dataset, mode), dataset, mode)
    trainer.sla.corrector.refresh(trainer.snapshot)
    trainer.method.train()
    return median(measure_seconds(trainer.run_step, mode.hardware.device) for _ in range(3))


if __name__ == "__main__":
    print("| Backbone | Whole | Two blocks | Ratio | One block | Ratio |\n|---|" + "--:|" * 5)
    for backbone in BACKBONES:
        full_seconds, *partial_seconds = (measure_step_seconds(backbone, n) for n in (None, 2, 1))
        cells = [f"{seconds:.2f} s | {full_seconds / seconds:.0f}" for seconds in partial_seconds]
        print(f"| {backbone} | {full_seconds:.1f} s | {' | '.join(cells)} |", flush=True)
