import numpy as np
import pytest
import torch

import fewshift
from fewshift.networks.hardware import Hardware
from fewshift.training.loop import Trainer, _Iteration
from tests.helpers import list_images

ACCELERATORS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.parametrize(
    ("features", "capability", "expected"),
    [
        ({"avx512_bf16": True}, "AVX512", "bfloat16"),
        ({"avx512_bf16": True}, "AVX2", "float32"),
        ({"avx512_f": True}, "AVX512", "float32"),
    ],
)
def test_cpu_uses_bfloat16_only_with_native_support(monkeypatch, features, capability, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert Hardware.select("cpu").precision == expected


@pytest.mark.parametrize("device", ["tpu", "cuda:99", "cpu:x"])
def test_unavailable_device_raises_input_error(device):
    with pytest.raises(fewshift.InputError, match=f"--device {device}: this machine has"):
        Hardware.select(device)


def test_bfloat16_applies_to_backbone_and_losses_stay_float32(loop_task, monkeypatch):
    dtypes, original_step = {}, _Iteration.step

    def record_dtypes(iteration, optimizer, **terms):
        module = iteration._trainer.method.network.backbone.module
        module.layer1.register_forward_hook(lambda _, __, y: dtypes.update(backbone=y.dtype))
        for name, term in terms.items():
            dtypes[name] = (term[1] if isinstance(term, tuple) else term).dtype
        original_step(iteration, optimizer, **terms)

    monkeypatch.setattr(_Iteration, "step", record_dtypes)
    fewshift.fit(
        **loop_task | {"mode": "finetune", "precision": "bfloat16", "steps": 2, "batch_size": 2}
    )
    assert dtypes.pop("backbone") == torch.bfloat16
    assert dtypes == dict.fromkeys(["source", "labeled", "entropy"], torch.float32)


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: np.empty(2**58)])
def test_out_of_memory_error_suggests_options(loop_task, monkeypatch, allocate):
    monkeypatch.setattr(Trainer, "run", lambda *_: allocate())
    with pytest.raises(fewshift.FewshiftError, match=r"Out of memory. Lower --image-size"):
        fewshift.fit(**loop_task)


DINOV2 = {"backbone": "vit_small_patch14_dinov2.lvd142m", "image_size": 56}


@pytest.mark.parametrize(
    "options",
    [
        {"method": "mcl", "steps": 60, "mode": "frozen"},
        {"method": "mcl", "steps": 60, "mode": "finetune"},
        DINOV2,
        DINOV2 | {"tune": True, "steps": 6},
    ],
    ids=["frozen", "finetune", "default", "tuned"],
)
@pytest.mark.parametrize("device", ACCELERATORS)
def test_accelerator_predictions_match_cpu_predictions(task, tmp_path, device, options):
    if not ACCELERATORS[device]:
        pytest.skip(f"no {device} device")
    options = task | options | {"device": device, "precision": "auto"}
    model = fewshift.fit(**options, out=tmp_path / "run")
    images = list_images(task["unlabeled"])
    expected = [path.parent.name for path in images]
    cpu_probabilities = fewshift.load(tmp_path / "run", "cpu").predict_proba(images)
    np.testing.assert_allclose(model.predict_proba(images), cpu_probabilities, atol=0.15)
    assert np.mean(np.array(model.predict(images)) == expected) > 0.9


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nA long explanation")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)


def test_unsupported_gpu_falls_back_to_cpu_unless_requested(gpu_without_kernels, caplog):
    assert Hardware.select("auto").device.type == "cpu"
    assert "(CUDA error: no kernel image is available), so the CPU is used" in caplog.text
    with pytest.raises(fewshift.InputError, match="cannot run on cuda:0"):
        Hardware.select("cuda")


def test_disable_tf32_sets_and_restores_precision():
    convolutions = torch.backends.cudnn.conv
    with Hardware(torch.device("cuda:0"), bfloat16=False).disable_tf32():
        assert convolutions.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"
