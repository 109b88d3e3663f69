"""Compare two processes under torchrun with a single process."""

import json

import pytest
import torch

import fewshift
from fewshift.benchmark.store import Store
from fewshift.networks.streams import StreamId
from fewshift.training.gradients import average_gradients
from fewshift.training.loop import Trainer
from tests.forking import fork_program
from tests.helpers import TINY, get_weights, have_same_weights, read_csv, to_flags, write_set

PROGRAM = """
import json, os, sys
from fewshift.cli.main import app, _join_process_group
from fewshift.networks.backbone import Backbone
from fewshift.training.checkpoints import Checkpoints

Checkpoints.should_save = lambda self, last: self._processes.is_leader
batch_sizes, forward = [], Backbone.forward
Backbone.forward = lambda self, x: batch_sizes.append(len(x) * bool(x.any())) or forward(self, x)
with _join_process_group():
    for index, arguments in enumerate(json.loads(sys.argv[1])):
        batch_sizes.clear()
        app(arguments, standalone_mode=False)
        with open(f"{sys.argv[2]}/images-{index}-{os.environ['RANK']}", "w") as file:
            file.write(str(sum(batch_sizes)))
"""
KILL_AFTER_THREE_STEPS = """
import os, signal
from fewshift.training.loop import Trainer

def run_step(self, run_step=Trainer.run_step):
    if self._last_step == 3 and self.processes.is_leader:
        os.kill(os.getpid(), signal.SIGKILL)
    run_step(self)

Trainer.run_step = run_step
"""


def run_torchrun(directory, *commands, prelude="", start_method="spawn"):
    """Run `commands` on two ranks, and return the exit status and the output.

    "spawn" gives each rank its own hash seed, as in production. "fork" skips their imports.
    """
    (script := directory / "program.py").write_text(prelude + PROGRAM)
    commands = json.dumps([list(map(str, arguments)) for arguments in commands])
    flags = ["--standalone", "--nproc-per-node=2", "--run-path", f"--start-method={start_method}"]
    (log := directory / "torchrun.log").write_text("")
    process = fork_program(
        "from torch.distributed.run import main; main()",
        [*flags, script, commands, directory],
        log,
        OMP_NUM_THREADS="1",
        CUDA_VISIBLE_DEVICES="",
    )
    process.join()
    return process.exitcode, log.read_text()


@pytest.fixture
def single_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def test_distributed_fit_predict_and_benchmark_match_single_process(
    task, tmp_path, monkeypatch, single_thread, cli
):
    (task["unlabeled"] / "red/truncated.png").write_bytes(
        (task["source"] / "red/0.png").read_bytes()[:200]
    )
    new_images = write_set(tmp_path / "domains/new", 30, seed=7)
    write_set(tmp_path / "domains/old", 5, seed=8)
    grid = TINY | {"methods": "st", "shots": 1, "seeds": 0, "steps": 4, "out": tmp_path / "grid"}
    status, output = run_torchrun(
        tmp_path,
        ["fit", *to_flags(**task, out=tmp_path / "run")],
        ["predict", tmp_path / "run", new_images, "--out", tmp_path / "new.csv"],
        ["benchmark", "run", tmp_path / "domains", *to_flags(**grid)],
    )
    assert status == 0, output
    assert (output.count("Saved in"), output.count("S+T + SLA |")) == (1, 1)
    image_counts = [
        [int((tmp_path / f"images-{command_index}-{rank}").read_text()) for rank in (0, 1)]
        for command_index in range(3)
    ]
    assert min(map(min, image_counts)) > 0
    assert sum(image_counts[1]) == 90
    assert [bool(run.scores) for run in Store(grid["out"]).load_runs()[0]] == [True] * 6

    monkeypatch.setenv("FEWSHIFT_CACHE", str(tmp_path / "empty-cache"))
    single_process_model = fewshift.fit(**task, out=tmp_path / "single", device="cpu")
    assert have_same_weights(single_process_model, fewshift.load(tmp_path / "run", "cpu"))
    assert read_csv(tmp_path / "single/predictions.csv") == read_csv(
        tmp_path / "run/predictions.csv"
    )
    cli(
        "predict",
        tmp_path / "single",
        new_images,
        "--out",
        tmp_path / "single.csv",
        "--device",
        "cpu",
    )
    assert read_csv(tmp_path / "single.csv") == read_csv(tmp_path / "new.csv")


def take_accumulated_step(trainer, step):
    """Emulate a two-process MME step by gradient accumulation, with rank 0's buffers."""
    network, sla = trainer.method.network, trainer.sla
    optimizer, data = trainer.method.optimizer, trainer.data
    for group, learning_rate in trainer._base_learning_rates:
        group["lr"] = learning_rate * (1 + 1e-4 * sla.get_schedule_step(step)) ** -0.75

    def compute_supervised_loss(batch_number):
        source = trainer.streams[StreamId.SOURCE].sample_labeled_batch(
            batch_number, data.source.labels
        )
        labeled = trainer.streams[StreamId.LABELED].sample_labeled_batch(
            batch_number, data.labeled.labels
        )
        outputs, targets = network(source.weak()), torch.eye(3)[source.labels]
        if step > sla.warmup:
            targets = targets.lerp(
                sla.corrector.centres.predict_probabilities(outputs.z.detach(), 0.6), 0.3
            )
        loss = torch.nn.functional.cross_entropy
        return (
            loss(outputs.logits, targets) + loss(network(labeled.weak()).logits, labeled.labels)
        ) / 2

    def compute_minimax_loss(batch_number):
        p = network(
            trainer.streams[StreamId.UNLABELED].sample_batch(batch_number).weak(), True
        ).logits.softmax(1)
        return 0.1 * (p * (p + 1e-10).log()).sum(dim=1).mean()

    for compute_loss in (compute_supervised_loss, compute_minimax_loss):
        optimizer.zero_grad()
        (compute_loss(2 * step - 1) / 2).backward()
        statistics = {name: buffer.clone() for name, buffer in network.named_buffers()}
        (compute_loss(2 * step) / 2).backward()
        network.load_state_dict(statistics, strict=False)
        optimizer.step()
    trainer.source_targets_called = True
    trainer._reset_snapshot()


def test_killed_distributed_finetune_resumes_and_matches_gradient_accumulation(
    loop_task, tmp_path, monkeypatch, single_thread
):
    loop_task |= {"mode": "finetune", "steps": 5, "warmup": 2, "interval": 3, "batch_size": 4}
    loop_task |= {"head_rate": 0.001, "backbone_rate": 0.0001, "device": "cpu"}
    out = tmp_path / "run"
    fit_arguments = ["fit", *to_flags(**loop_task, out=out, resume=True)]
    run_torchrun(tmp_path, fit_arguments, prelude=KILL_AFTER_THREE_STEPS, start_method="fork")
    assert not (out / "model.json").exists()
    with pytest.raises(fewshift.InputError, match="number of processes was 2 and is now 1"):
        fewshift.fit(**loop_task, out=out, resume=True)
    assert "Saved in" in run_torchrun(tmp_path, fit_arguments, start_method="fork")[1]

    monkeypatch.setattr(Trainer, "take_step", take_accumulated_step)
    single_process_model, distributed_model = fewshift.fit(**loop_task), fewshift.load(out, "cpu")
    # Use few steps: once rounding flips a ReLU, the difference grows tenfold per step.
    torch.testing.assert_close(
        get_weights(single_process_model), get_weights(distributed_model), atol=1e-3, rtol=1e-3
    )
    weights_without_refresh = get_weights(fewshift.fit(**loop_task | {"interval": 99}))
    with pytest.raises(AssertionError):  # the tolerance still detects one missed centre refresh
        torch.testing.assert_close(
            weights_without_refresh, get_weights(distributed_model), atol=1e-3, rtol=1e-3
        )


def test_library_ignores_torchrun_environment_by_default(tiny_run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "user-program")
    assert len(fewshift.load(tiny_run.out).predict(tiny_run.labeled)) == 6


def test_all_reduce_uses_parameter_device_for_nccl(monkeypatch):
    class AllReduceCalled(Exception):
        pass

    def all_reduce(tensor):
        raise AllReduceCalled(tensor.device.type)

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    with pytest.raises(AllReduceCalled, match="meta"):
        average_gradients([torch.zeros(1, device="meta")], process_count=2)
