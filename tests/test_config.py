import shlex

import pytest

import fewshift
from fewshift import InputError
from fewshift.options.loading import load_settings
from fewshift.options.settings import format_fit_command
from fewshift.workflow.learner import create_learner
from tests.helpers import have_same_weights


def test_flags_override_config_file_which_overrides_preset(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text(
        'source = "studio"\npreset = "office-home"\nsteps = 700\nalpha = 0.5\n'
        'image-size = "64x96"\n'
        'method = "cdac"\nwarmup = 9\n[method_options]\nthreshold = 0.5\nramp_steps = 3\n'
    )
    options = {"config": file, "alpha": "0.1", "seed": None, "method_options": ["threshold=0.7"]}
    settings = load_settings(options)
    assert (settings.learner.alpha, settings.learner.steps, settings.learner.mode) == (
        0.1,
        700,
        "finetune",
    )
    assert (settings.inputs.source, settings.encoder.image_size) == (
        [tmp_path / "studio"],
        (64, 96),
    )
    assert settings.learner.method_options == {"threshold": "0.7", "ramp_steps": 3}


@pytest.mark.parametrize(
    ("preset", "method", "steps", "warmup"),
    [
        ("office-home", "mme", 10_000, 500),
        ("office-home", "cdac", 10_000, 2000),
        ("office31", "st", 5000, 2000),
        ("domainnet", "mme", 50_000, 3000),
        ("DomainNet", "CDAC", 100_000, 50_000),
    ],
)
def test_presets_match_paper_values(preset, method, steps, warmup):
    settings = load_settings({"source": "s", "preset": preset, "method": method})
    learner, encoder = settings.learner, settings.encoder
    assert (learner.steps, learner.warmup, learner.interval) == (steps, warmup, 500)
    assert (encoder.backbone, encoder.image_size) == ("resnet34.tv_in1k", (224, 224))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": None}, "--source is required"),
        ({"labeled": ""}, "--labeled should be a path"),
        ({"unlabelled": "u"}, "unlabelled is not an option. Did you mean 'unlabeled'"),
        ({"method": "mmee"}, "--method should be one of .*mme.*; got 'mmee'"),
        ({"alpha": 2}, "--alpha should be less than or equal to 1; got 2"),
        ({"head_rate": "nan"}, "--head-rate should be a finite number"),
        ({"image_size": "1x2x3"}, "--image-size"),
        ({"image_size": 100_000}, "--image-size should be less than or equal to 2048"),
        ({"method": "mme", "steps": 100, "warmup": 100}, "leaves SLA none"),
        ({"preset": "office31", "steps": 400}, "warm-up of 500 steps"),
        ({"backbone": "own.safetensors"}, "needs --architecture"),
        ({"backbone": "own.pth"}, "needs --architecture"),
        ({"black_level": 9, "white_level": 3}, "--white-level should be above black"),
        ({"method": "spread", "mode": "finetune"}, "add --warm-start"),
        ({"warm_start": True}, "needs --mode finetune"),
        ({"resume": True}, "--resume needs --out"),
        ({"config": "absent.toml"}, "absent.toml"),
    ],
)
def test_invalid_option_error_names_option(options, message):
    with pytest.raises(InputError, match=message):
        create_learner(load_settings({"source": "s", **options}).learner)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step = 3", "run.toml: step is not an option"),
        ("steps = 0", "run.toml: steps should"),
        ("=", "TOML"),
    ],
)
def test_invalid_config_error_names_file(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings({"source": "s", "config": tmp_path / "run.toml"})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preset": "domainnet"}, (1, 1)),
        ({"preset": "domainnet", "method_options": {"sharpening": 2}}, (1, 2)),
        ({"preset": "office-home"}, (0.2, 1.25)),
        ({"mode": "finetune"}, (0.2, 1.25)),
        ({}, (1, 1.25)),
    ],
)
def test_method_options_depend_on_preset_and_mode(options, expected):
    settings = load_settings({"source": "s", "method": "mcl", **options})
    constants = create_learner(settings.learner).method_options
    assert (constants.class_weight, constants.sharpening) == expected


@pytest.mark.parametrize(
    ("options", "warmup", "alpha"),
    [
        ({"corrector": "self"}, 0, 0.3),
        ({"corrector": "self", "warmup": 7}, 7, 0.3),
        ({"corrector": "ideal-model"}, 0, 1),
        ({"corrector": "labeled-centres"}, 500, 0.3),
        ({"alpha_ramp": 2000}, 0, 0.3),
    ],
)
def test_corrector_and_alpha_ramp_set_warmup_and_alpha_defaults(options, warmup, alpha):
    settings = load_settings({"source": "s", "preset": "office-home", **options})
    assert (settings.learner.warmup, settings.learner.alpha) == (warmup, alpha)


@pytest.mark.parametrize(
    "options",
    [
        {"rename": {"red": "dark red"}, "always_answer": True, "sla": False, "mean": "-1,0,1"},
        {"preset": "office31", "mode": "frozen", "steps": 6, "warmup": 2},
        {"mode": "finetune", "method": "cdac", "steps": 2, "flip": False},
    ],
    ids=["default", "a preset, but frozen", "finetune"],
)
def test_formatted_fit_command_reproduces_run(task, tmp_path, monkeypatch, cli, options):
    monkeypatch.chdir(tmp_path)
    first = fewshift.fit(**task, **options)
    result = cli(*shlex.split(format_fit_command(first.settings))[1:])
    assert result.status == 0, result.err
    repeated = fewshift.load("again")
    assert repeated.settings == first.settings
    assert have_same_weights(repeated, first)
