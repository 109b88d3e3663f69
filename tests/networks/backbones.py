"""Test helper that builds a backbone from `fit` options, without a dataset."""

from fewshift.networks.hardware import Hardware
from fewshift.networks.pretrained import make_backbone
from fewshift.options.loading import load_settings

CPU = Hardware.select("cpu", "float32")


def build_backbone(with_weights=True, **options):
    return make_backbone(load_settings({"source": "s", **options}).encoder, CPU, with_weights)
