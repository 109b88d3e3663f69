import pytest

from tests.helpers import TINY, write_set


def write_domains(directory):
    write_set(directory / "studio", 8, seed=1)
    write_set(directory / "field" / "images", 10, seed=2, tint=70)
    return directory


@pytest.fixture
def grid_options(tmp_path):
    """Keyword arguments for a fast `benchmark.run`."""
    paths = {"dataset": write_domains(tmp_path / "colours"), "out": tmp_path / "results"}
    run_options = {"tasks": "studio:field", "shots": 1, "seeds": 0, "steps": 20, "quiet": True}
    return paths | run_options | TINY | {"methods": "mme", "variants": "control,sla"}
