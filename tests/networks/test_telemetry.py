"""Weight downloads disable Hugging Face telemetry, unless the user has enabled it."""

import os

import pytest
from huggingface_hub import constants as hub_constants

from fewshift.networks import pretrained
from fewshift.networks.hardware import Hardware
from fewshift.options.encoder import EncoderOptions
from tests.helpers import TINY_BACKBONE

VARIABLE = "HF_HUB_DISABLE_TELEMETRY"


@pytest.mark.parametrize(("user_value", "expected"), [(None, ("1", True)), ("0", ("0", False))])
def test_telemetry_is_disabled_before_download_by_default(monkeypatch, user_value, expected):
    monkeypatch.setenv(VARIABLE, "0")  # also makes monkeypatch restore an unset variable
    if user_value is None:
        monkeypatch.delenv(VARIABLE)
    monkeypatch.setattr(hub_constants, VARIABLE, False)
    settings_at_download, create_timm = [], pretrained.create_timm

    def create_without_download(architecture, **options):
        if options.get("pretrained"):
            settings_at_download.append(
                (os.environ.get(VARIABLE), hub_constants.HF_HUB_DISABLE_TELEMETRY)
            )
        return create_timm(architecture)

    monkeypatch.setattr(pretrained, "create_timm", create_without_download)
    pretrained.make_backbone(EncoderOptions(backbone=TINY_BACKBONE), Hardware.select("cpu"))
    assert settings_at_download == [expected]
