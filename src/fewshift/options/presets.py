"""The registry of built-in methods, and their default options by mode, preset and recipe."""

from dataclasses import dataclass
from typing import Any

from fewshift.options.fields import normalize_case

Options = dict[str, Any]

# Import paths, so that `fewshift --help` can list the methods without importing PyTorch.
METHODS = {
    "st": "fewshift.methods.st:SourcePlusTarget",
    "dann": "fewshift.methods.dann:DomainAdversarial",
    "ent": "fewshift.methods.ent:EntropyMinimisation",
    "mme": "fewshift.methods.mme:MinimaxEntropy",
    "ape": "fewshift.methods.ape:AttractPerturbExplore",
    "cdac": "fewshift.methods.cdac:AdaptiveClustering",
    "decota": "fewshift.methods.decota:DeepCoTraining",
    "mcl": "fewshift.methods.mcl:MultilevelConsistency",
}
SOLVER = "spread"  # a full-batch solver; `METHODS` train on mini-batches
LEARNERS = [SOLVER, *METHODS]

MODE_DEFAULTS: dict[str, Options] = {
    "frozen": {
        "method": SOLVER,
        "backbone": "vit_small_patch14_dinov2.lvd142m",
        "steps": 1000,
        "head_rate": 0.003,
    },
    "finetune": {"method": "mme", "backbone": "resnet34.tv_in1k", "steps": 5000, "head_rate": 0.01},
}
TUNED_BLOCKS, TUNING_STEPS = 1, 80  # for `--tune`

# The SLA warm-up is 5% of `steps` for these methods, and 20% for all others.
SHORT_WARMUP_METHODS = ("dann", "ent", "mme", "ape", "decota")

BACKBONE_LEARNING_RATE = 0.001  # the paper's learning rate for ResNet-34
TRANSFORMER_LEARNING_RATE = (
    0.0001  # finetuning at `BACKBONE_LEARNING_RATE` degrades a vision transformer
)

_PAPER_DEFAULTS = {
    "mode": "finetune",
    "backbone": "resnet34.tv_in1k",
    "image_size": 224,
    "flip": True,
    "batch_size": 24,
    "head_rate": 0.01,
    "validation_interval": 500,
    "alpha": 0.3,
    "temperature": 0.6,
    "interval": 500,
}


@dataclass(frozen=True)
class Preset:
    shared_options: Options
    overrides_by_method: dict[str, Options]

    def get_options(self, method: str) -> Options:
        overrides = self.overrides_by_method.get(method, {})
        return self.shared_options | {
            name: overrides[name] for name in overrides if name != "method_options"
        }

    def method_options(self, method: str) -> Options:
        return dict(self.overrides_by_method.get(method, {}).get("method_options", {}))


_CDAC_OPTIONS: Options = {"pairs_by": "features", "consistency_weight": 30, "ramp_steps": 2000}
_OFFICE_OVERRIDES: dict[str, Options] = {
    "st": {"warmup": 2000},
    "ape": {"method_options": {"perturbation_weight": 10}},
    "cdac": {"warmup": 2000, "method_options": _CDAC_OPTIONS},
    "decota": {"steps": 20_000},
    "mcl": {"warmup": 2000, "method_options": {"transport_after": 250}},
}
_DOMAINNET_OVERRIDES: dict[str, Options] = {
    "ape": {"steps": 70_000},
    "cdac": {"steps": 100_000, "warmup": 50_000, "method_options": _CDAC_OPTIONS},
    "decota": {"steps": 20_000},
    "mcl": {"method_options": {"class_weight": 1, "sharpening": 1, "transport_after": 250}},
}

PRESETS = {
    "office-home": Preset(_PAPER_DEFAULTS | {"steps": 10_000, "warmup": 500}, _OFFICE_OVERRIDES),
    "domainnet": Preset(_PAPER_DEFAULTS | {"steps": 50_000, "warmup": 3000}, _DOMAINNET_OVERRIDES),
    "office31": Preset(_PAPER_DEFAULTS | {"steps": 5000, "warmup": 500}, _OFFICE_OVERRIDES),
}

# Options in which each method's reference implementation differs from the SLA implementation.
_JOINT_PASS_OVERRIDES: Options = {
    "unlabeled_batch_size": 48,
    "method_options": {"joint_pass": True},
}
ORIGINAL = Preset(
    {"centre_crop": True},
    {
        "st": {"method_options": {"joint_pass": True}},
        "ent": _JOINT_PASS_OVERRIDES,
        "mme": _JOINT_PASS_OVERRIDES,
        "ape": {"steps": 50_000, "method_options": {"compare": "features"}},
        "cdac": {
            "unlabeled_batch_size": 48,
            "bottleneck": False,
            "method_options": _CDAC_OPTIONS | {"joint_pass": True, "ramp_steps": 20_000},
        },
        "decota": {"steps": 20_000},
        "mcl": {
            "steps": 50_000,
            "unlabeled_batch_size": 48,
            "unlabeled_padding": 0.125,
            "method_options": {"joint_pass": True, "one_step": True, "averaged": True},
        },
    },
)

# Overrides of the paper's hyperparameters for frozen features. See `docs/methods.md`.
FROZEN = Preset(
    {},
    {
        "dann": {"backbone_rate": 0.01, "method_options": {"reversal_weight": 0.1}},
        "mme": {"backbone_rate": 0.005},
        "ape": {"head_rate": 0.001, "method_options": {"perturbation_weight": 0.1, "radius": 3}},
        "cdac": {
            "feature_dropout": 0.3,
            "method_options": {"pairs_by": "guesses", "consistency_weight": 30},
        },
        "decota": {"head_rate": 0.01},
        "mcl": {"method_options": {"class_weight": 1}},
    },
)
# Methods that require a trainable backbone, mapped to the reason.
INEFFECTIVE_WHEN_FROZEN = {"dann": "one linear layer cannot hide the domain from its discriminator"}


def describe_defaults(name: str) -> str:
    frozen, finetune = (defaults[name] for defaults in MODE_DEFAULTS.values())
    return f"Default: {frozen}, or {finetune} to finetune."


def get_preset_method(method: Any, preset_of: Any) -> str:
    """Return the name of the built-in method whose defaults apply."""
    return str(normalize_case(method if normalize_case(method) in LEARNERS else preset_of))


def resolve_defaults(options: Options) -> Options:
    """Return the defaults for `options`. Precedence: corrector, recipe, preset, then mode."""
    preset = PRESETS.get(str(normalize_case(options.get("preset"))))
    finetune = normalize_case(options.get("mode", "finetune" if preset else None)) == "finetune"
    defaults = dict(MODE_DEFAULTS["finetune" if finetune else "frozen"])
    if preset:
        defaults["method"] = MODE_DEFAULTS["finetune"]["method"]
    method = get_preset_method(options.get("method", defaults["method"]), options.get("preset_of"))
    if preset or not finetune:
        defaults |= (preset or FROZEN).get_options(method)
    if normalize_case(options.get("recipe")) == "original":
        max_steps = max(defaults["steps"], ORIGINAL.get_options(method).get("steps", 0))
        # Keep the larger step count, because APE's DomainNet preset exceeds its recipe's.
        defaults |= ORIGINAL.get_options(method) | {"steps": max_steps}
    if options.get("tune"):
        defaults["steps"] = TUNING_STEPS
    # For a non-default backbone, `backbone_rate` is resolved after the backbone is built.
    is_custom_backbone = (
        finetune and options.get("backbone", defaults["backbone"]) != defaults["backbone"]
    )
    defaults.setdefault("backbone_rate", None if is_custom_backbone else BACKBONE_LEARNING_RATE)
    corrector = normalize_case(options.get("corrector"))
    if corrector in ("self", "ideal-model") or options.get("alpha_ramp"):
        defaults["warmup"] = 0
    if corrector == "ideal-model":
        defaults["alpha"] = 1
    return defaults
