import os
import signal
import sys
import time
from itertools import product
from pathlib import Path

import pytest
import timm
from safetensors.torch import load_file, save_file

import fewshift
from fewshift import InputError
from fewshift.networks.engine import TorchEngine
from fewshift.options.presets import METHODS
from fewshift.training import checkpoints
from fewshift.training.loop import Trainer, _Iteration
from tests.forking import CLI_PROGRAM, fork_program
from tests.helpers import have_same_weights, to_flags, write_set

pytestmark = pytest.mark.usefixtures("shared_cache")

# Save a checkpoint after every step, and block at step 10 so that the signal precedes the end.
PAUSE_PROGRAM = """
import signal, time
from fewshift.training.checkpoints import Checkpoints
from fewshift.training.loop import Trainer

def run_step_or_block(trainer, run_step=Trainer.run_step):
    while trainer._last_step == 10:
        time.sleep(0.1)
    run_step(trainer)

signal.signal(signal.SIGINT, signal.default_int_handler)
Checkpoints.should_save = lambda self, last: True
Trainer.run_step = run_step_or_block
"""


def run_interrupted_fit(stop_step, **options):
    """Fit with a checkpoint after every step, and raise KeyboardInterrupt after `stop_step`."""
    run_step = Trainer.run_step

    def run_step_or_interrupt(trainer):
        if trainer._last_step == stop_step:
            raise KeyboardInterrupt
        run_step(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "should_save", lambda self, last: True)
        patch.setattr(Trainer, "run_step", run_step_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fewshift.fit(**options)


@pytest.mark.parametrize(
    ("method", "mode"),
    # A method's own state is the same in both modes. DECOTA also has a second backbone.
    [*product(METHODS, ["frozen"]), *product(["mme", "decota"], ["finetune"])],
)
def test_resumed_run_matches_uninterrupted_run(loop_task, tmp_path, method, mode, monkeypatch):
    loop_task |= {"method": method, "mode": mode, "steps": 10, "warmup": 4, "interval": 3}
    loop_task |= {"batch_size": 6, "out": tmp_path / "run"}
    if mode == "frozen":
        loop_task["validation"] = write_set(tmp_path / "validation", 3, seed=9, tint=35)
    uninterrupted = fewshift.fit(**loop_task | {"out": None})
    for stop_step in (-1, 2, 4, 7)[method != "decota" :]:  # in pretraining, and around `warmup`
        run_interrupted_fit(stop_step, **loop_task, resume=True)
    steps, run_step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda trainer: (run_step(trainer), steps.append(trainer._last_step))
    )
    resumed = fewshift.fit(**loop_task, resume=True)
    assert steps == [8, 9, 10]
    assert have_same_weights(uninterrupted, resumed)
    assert uninterrupted.metrics.items() <= resumed.metrics.items()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_resume_after_signal_matches_uninterrupted_run(loop_task, tmp_path, signal_number):
    loop_task["steps"] = 20
    out, log = tmp_path / "run", tmp_path / "log"
    process = fork_program(
        PAUSE_PROGRAM + CLI_PROGRAM, ["fit", *to_flags(**loop_task, out=out)], log
    )
    try:
        while not list(out.glob("*/checkpoint.safetensors")):
            assert process.is_alive(), log.read_text()
            time.sleep(0.02)
        with pytest.raises(InputError, match="Another fewshift process"):
            fewshift.fit(**loop_task, out=out, overwrite=True)
        os.kill(process.pid, signal_number)
        process.join(120)
        assert not process.is_alive()
    finally:
        process.kill()
    assert "Traceback" not in log.read_text()
    assert not (out / "model.json").exists()
    assert have_same_weights(
        fewshift.fit(**loop_task, out=out, resume=True), fewshift.fit(**loop_task)
    )
    assert [path.name for path in out.glob(".*")] == []


def test_resume_rejects_changed_inputs_and_names_the_change(loop_task, tmp_path):
    loop_task["out"] = tmp_path / "run"
    run_interrupted_fit(3, **loop_task)
    with pytest.raises(InputError, match="unfinished run"):
        fewshift.fit(**loop_task)
    with pytest.raises(InputError, match=r"--alpha was 0\.3 and is now 0\.5"):
        fewshift.fit(**loop_task, resume=True, alpha=0.5)
    save_file(
        timm.create_model("test_resnet").state_dict(),
        weights_path := tmp_path / "custom.safetensors",
    )
    with pytest.raises(InputError, match="the weights of --backbone changed"):
        fewshift.fit(
            **loop_task | {"backbone": weights_path}, architecture="test_resnet", resume=True
        )
    (loop_task["labeled"] / "red/0.png").rename(loop_task["labeled"] / "blue/7.png")
    with pytest.raises(InputError, match="the images or labels of --labeled changed"):
        fewshift.fit(**loop_task, resume=True)


def test_resume_returns_finished_run_without_retraining(loop_task, tmp_path, monkeypatch):
    finished_model = fewshift.fit(**loop_task, out=tmp_path / "run")
    monkeypatch.setattr(Trainer, "run", None)
    loop_task["source"] = loop_task["source"].rename(tmp_path / "moved")
    assert have_same_weights(
        finished_model, fewshift.fit(**loop_task, out=tmp_path / "run", resume=True)
    )
    with pytest.raises(InputError, match="--seed was 0"):
        fewshift.fit(**loop_task, out=tmp_path / "run", resume=True, seed=1)


def test_divergence_preserves_last_finite_checkpoint(loop_task, tmp_path, monkeypatch):
    step = _Iteration.step

    def step_and_inject_nan(iteration, optimizer, **terms):
        step(iteration, optimizer, **terms)
        if iteration.number == 5 and "entropy" in terms:
            iteration._trainer.method.network.head.classifier.weight.data[0, 0] = float("nan")

    monkeypatch.setattr(checkpoints.Checkpoints, "should_save", lambda self, last: True)
    monkeypatch.setattr(_Iteration, "step", step_and_inject_nan)
    with pytest.raises(fewshift.FewshiftError, match="not finite at step 5"):
        fewshift.fit(**loop_task, out=tmp_path / "run")
    (checkpoint,) = (tmp_path / "run").glob("*/checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint).values())


def test_interrupted_feature_extraction_reuses_cached_batches(
    task, backbone_passes, monkeypatch, tmp_path
):
    run = TorchEngine.run

    def run_or_interrupt(*arguments, **options):
        if len(backbone_passes) == 4:  # the number of batches between cache writes
            raise KeyboardInterrupt
        return run(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(TorchEngine, "run", run_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fewshift.fit(**task)
    resumed = fewshift.fit(**task)
    total_pass_count = len(backbone_passes)
    monkeypatch.setenv("FEWSHIFT_CACHE", str(tmp_path / "empty-cache"))
    assert have_same_weights(resumed, fewshift.fit(**task))
    assert len(backbone_passes) == 2 * total_pass_count


@pytest.mark.parametrize(("save_seconds", "expected_interval"), [(0.01, 10), (1, 50)])
def test_checkpoint_interval_respects_minimum_and_overhead_limit(
    tmp_path, monkeypatch, save_seconds, expected_interval
):
    now = [0.0]

    def simulate_save(*_):
        now[0] += save_seconds
        return b""

    monkeypatch.setattr(checkpoints.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(checkpoints, "save", simulate_save)
    store = checkpoints.Checkpoints(tmp_path / "checkpoint", {}, resume=False)
    store.save(checkpoints.CheckpointState({}, {}))
    now[0] += expected_interval - 0.1
    assert not store.should_save(last=False)
    now[0] += 0.2
    assert store.should_save(last=False)


def test_resume_rejects_different_training_version(loop_task, tmp_path, monkeypatch):
    run_interrupted_fit(3, **loop_task, out=tmp_path / "run")
    monkeypatch.setattr("fewshift.workflow.resume.TRAINING_VERSION", 99)
    with pytest.raises(InputError, match="own training code has changed"):
        fewshift.fit(**loop_task, out=tmp_path / "run", resume=True)


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc/self/maps")
def test_checkpoint_is_not_memory_mapped_after_resume(loop_task, tmp_path):
    loop_task["steps"] = 5
    run_interrupted_fit(3, **loop_task, out=tmp_path / "run")
    is_mapped = []

    def record_memory_mapping(event):
        is_mapped.append("checkpoint.safetensors" in Path("/proc/self/maps").read_text())

    fewshift.fit(**loop_task, out=tmp_path / "run", resume=True, callback=record_memory_mapping)
    assert is_mapped == [False, False]
