"""CUDA graph replay. Without a GPU, capture is mocked and only graph management is tested."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import fewshift
from fewshift.networks.replay import Replayer
from fewshift.options.presets import METHODS
from tests.helpers import get_weights


@pytest.fixture
def replayer(monkeypatch):
    def mock_capture(run, sample_args, **options):
        run(*sample_args)
        return run

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", mock_capture)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: nullcontext())
    return Replayer(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), nullcontext)


def count_graphs(replayer):
    return sum(map(len, replayer._graphs.values()))


def test_graph_is_reused_only_after_its_output_is_released(replayer):
    x = torch.randn(4, 3)
    first, second = replayer(x).sum(), replayer(x).sum()
    assert count_graphs(replayer) == 2
    assert replayer._module[1].num_batches_tracked == 2
    (first + second).backward()
    del first, second
    live_outputs = [replayer(x) for _ in range(2)]
    assert count_graphs(replayer) == 2
    live_outputs += [replayer(x) for _ in range(4)]
    assert [output is None for output in live_outputs] == [False] * 5 + [True]


def test_unsupported_passes_are_not_replayed(replayer):
    x = torch.randn(4, 3)
    assert replayer(x.clone().requires_grad_()) is None
    with torch.no_grad():
        assert replayer(x) is None
    replayer(x)
    replayer._module[1].eval()
    loss = replayer(x).sum()
    assert count_graphs(replayer) == 2
    loss.backward(retain_graph=True)
    with pytest.raises(fewshift.FewshiftError, match="--no-cuda-graphs"):
        loss.backward()
    replayer._module[0].register_forward_hook(lambda *_: None)
    assert replayer(x) is None


def test_capture_failure_falls_back_to_eager_mode(replayer, monkeypatch, caplog):
    def raise_capture_error(run, sample_args, **options):
        run(*sample_args)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", raise_capture_error)
    assert [replayer(torch.randn(4, 3)) for _ in range(2)] == [None, None]
    assert caplog.text.count("Training without CUDA graphs") == 1
    assert replayer._module[1].num_batches_tracked == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
@pytest.mark.parametrize(("method", "compile"), [*((m, False) for m in METHODS), ("mme", True)])
def test_cuda_graph_training_matches_eager_training(
    loop_task, method, compile, monkeypatch, caplog
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    options = loop_task | {"mode": "finetune", "method": method, "steps": 6, "batch_size": 6}
    replayed, eager = (
        fewshift.fit(**options, cuda_graphs=enabled, compile=compile) for enabled in (True, False)
    )
    assert "Training without CUDA graphs" not in caplog.text
    torch.testing.assert_close(get_weights(replayed), get_weights(eager), atol=2e-3, rtol=1e-2)
