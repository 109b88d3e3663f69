"""Device selection without the `torch` extra."""

from fewshift.features import devices


def test_unused_gpu_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(devices, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "has_pytorch", lambda: False)
    assert devices.resolve_device("cpu") == "cpu"
    assert not caplog.messages
    assert [devices.resolve_device("auto") for _ in range(2)] == ["cpu", "cpu"]
    (message,) = caplog.messages
    assert "pip install torch torchvision timm" in message
