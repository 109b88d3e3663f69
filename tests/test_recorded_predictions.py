"""A regression test of the default's probabilities, so that a refactoring cannot change them.

After an intended change, raise `TRAINING_VERSION` and run
`python -m tests.test_recorded_predictions`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import fewshift
from tests.helpers import COLOURS, TINY, write_task

RECORDING = Path(__file__).with_name("recorded_predictions.json")


def compute_probabilities(directory):
    """Blends of two class colours lie near the decision boundary, where any change shows."""
    model = fewshift.fit(**write_task(directory), **TINY, device="cpu")
    blends = np.linspace(COLOURS["blue"], COLOURS["red"], 9).astype(int).tolist()
    return model.predict_proba([Image.new("RGB", (56, 40), tuple(rgb)) for rgb in blends])


def test_default_probabilities_match_the_recording(tmp_path):
    expected = json.loads(RECORDING.read_text())
    np.testing.assert_allclose(compute_probabilities(tmp_path), expected, atol=2e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        probabilities = compute_probabilities(Path(temporary))
    RECORDING.write_text(json.dumps(probabilities.astype(float).round(5).tolist()) + "\n")
