import importlib
import json
import shutil
import sys

import pytest
from torch.nn import functional as F

import fewshift
from fewshift import InputError
from fewshift.methods import Supervised
from fewshift.methods.loading import load_method_class
from fewshift.methods.user_code import hash_user_code
from fewshift.options.loading import load_settings
from fewshift.workflow.learner import create_learner
from tests.helpers import EXAMPLES, have_same_weights, run_process, to_flags

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def method_file(tmp_path):
    return shutil.copy(EXAMPLES / "fixmatch.py", tmp_path / "custom.py")


def test_example_trains_with_sla_and_model_loads_without_source_file(
    loop_task, method_file, tmp_path, cli
):
    loop_task |= {"method": f"{method_file}:FixMatch", "method_options": "threshold=0.5"}
    result = cli("fit", *to_flags(**loop_task, out=tmp_path / "run"))
    assert "FixMatch with SLA" in result.out
    model_from_class = fewshift.fit(
        **loop_task
        | {"method": load_method_class(loop_task["method"]), "method_options": {"threshold": 0.5}}
    )
    assert {"consistency", "sla_loss", "sla_agreement"} < set(
        model_from_class.metrics["losses"][-1]
    )
    assert have_same_weights(model_from_class, fewshift.load(tmp_path / "run"))
    method_file.unlink()
    evaluation = run_process("evaluate", tmp_path / "run", loop_task["labeled"], "--json")
    assert json.loads(evaluation.stdout) == fewshift.evaluate(
        model_from_class, loop_task["labeled"]
    )


def test_fit_accepts_locally_defined_class(loop_task):
    class LocalMethod(Supervised):
        def iterate(self, iteration):
            iteration.step(self.optimizer, **self.supervised(iteration).terms)

    model = fewshift.fit(**loop_task | {"method": LocalMethod, "preset_of": "st"})
    assert have_same_weights(model, fewshift.fit(**loop_task | {"method": "st"}))


def test_sla_rejects_method_that_never_calls_source_targets(loop_task):
    class IgnoresSla(Supervised):
        def iterate(self, iteration):
            logits = self.network(iteration.source.weak()).logits
            iteration.step(self.optimizer, source=F.cross_entropy(logits, iteration.source.labels))

    with pytest.raises(InputError, match=r"IgnoresSla has not called `iteration\.source_targets`"):
        fewshift.fit(**loop_task | {"method": IgnoresSla})
    assert fewshift.fit(**loop_task | {"method": IgnoresSla, "sla": False}).metrics["sla"] is False


def test_preset_of_applies_schedule_and_matching_options(method_file):
    def build_learner(**options):
        settings = {"source": "s", "method": f"{method_file}:FixMatch", **options}
        return create_learner(load_settings(settings).learner)

    assert build_learner(preset_of="cdac", preset="domainnet").options.warmup == 50_000
    method_file.with_name("weighted.py").write_text(
        method_file.read_text().replace(
            "    threshold:", "    class_weight: float = 0\n    threshold:"
        )
    )
    weighted = f"{method_file.with_name('weighted.py')}:FixMatch"
    assert build_learner(method=weighted, preset_of="mcl").method_options.class_weight == 1
    assert build_learner(method=weighted, preset_of="cdac").method_options.class_weight == 0


def test_resume_rejects_edited_method_file(loop_task, method_file, tmp_path):
    loop_task |= {
        "method": f"{method_file}:FixMatch",
        "steps": 5,
        "out": tmp_path / "run",
        "resume": True,
    }
    fewshift.fit(**loop_task)
    method_file.write_text(method_file.read_text().replace(">=", ">"))
    with pytest.raises(InputError, match="the code of --method changed"):
        fewshift.fit(**loop_task)


@pytest.mark.parametrize(
    "import_statement",
    ["from weights import WEIGHT", "def load_weights():\n    import weights"],
    ids=["eager", "lazy"],
)
def test_editing_imported_sibling_module_changes_hash(
    method_file, tmp_path, monkeypatch, import_statement
):
    def hash_method(weight, directory):
        monkeypatch.delitem(sys.modules, "weights", raising=False)
        (directory := tmp_path / directory).mkdir()
        (directory / "weights.py").write_text(f"WEIGHT = {weight}")
        (directory / "custom.py").write_text(f"{method_file.read_text()}{import_statement}\n")
        return hash_user_code(load_method_class(f"{directory}/custom.py:FixMatch"))

    assert hash_method(1, "first") == hash_method(1, "moved") != hash_method(10, "edited")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("{file}:Fixmatch", "has no class 'Fixmatch'. Did you mean 'FixMatch'"),
        ("{file}:Options", "is not a subclass"),
        ("{file}:Supervised", "does not define `iterate`"),
        ("missing.py:Custom", "cannot load missing.py"),
        ("missing:Custom", "cannot load missing"),
    ],
)
def test_invalid_method_reference_raises_input_error(loop_task, method_file, reference, message):
    with pytest.raises(InputError, match=message):
        fewshift.fit(**loop_task | {"method": reference.format(file=method_file)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corrector": "ideal-centres"}, "is an oracle"),
        ({"corrector": "labeled-centres", "labeled": None}, "needs labelled target images"),
        ({"method": "decota", "labeled": None}, "DECOTA needs labelled"),
        ({"method": "ape", "method_options": {"compare": "features"}}, "Add --no-bottleneck"),
        ({"method": "spread", "corrector": "self"}, "do not apply to spread"),
    ],
)
def test_unmet_method_or_corrector_requirement_raises_input_error(loop_task, options, message):
    with pytest.raises(InputError, match=message):
        fewshift.fit(**loop_task | options)


def test_hash_rejects_file_edited_after_import(method_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    original_hash = hash_user_code(method := load_method_class("custom:FixMatch"))
    method_file.write_text(method_file.read_text().replace(">=", ">"))
    with pytest.raises(InputError, match=r"custom\.py has changed since Python imported it"):
        hash_user_code(method)
    assert hash_user_code(importlib.reload(sys.modules["custom"]).FixMatch) != original_hash
    del sys.modules["custom"]


def test_checkpoint_supports_aliased_submodule(loop_task, tmp_path):
    class Aliased(load_method_class("st")):
        def __init__(self, setup, options):
            super().__init__(setup, options)
            self.head = self.network.head

    aliased = fewshift.fit(**loop_task | {"method": Aliased, "preset_of": "st"}, out=tmp_path / "r")
    assert have_same_weights(aliased, fewshift.fit(**loop_task | {"method": "st"}))


def test_editing_method_file_during_fit_does_not_affect_weights(loop_task, method_file):
    loop_task |= {"method": f"{method_file}:FixMatch", "steps": 3}
    expected = fewshift.fit(**loop_task)
    actual = fewshift.fit(**loop_task, callback=lambda _: method_file.write_text("invalid syntax"))
    assert have_same_weights(actual, expected)
