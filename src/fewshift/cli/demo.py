"""`fewshift demo`: write digit images to disk and run `fit` on them."""

import shlex
import sys
from pathlib import Path
from typing import Any

import fewshift
from fewshift.cli import demo_images, display
from fewshift.model.label_file import LABELS_FILE
from fewshift.utils.errors import InputError


def run_demo(out: Path, overwrite: bool) -> None:
    label_command = f"fewshift label {shlex.quote(str(out / 'model'))}"
    if not overwrite and (out / "model" / LABELS_FILE).exists():
        raise InputError(
            f"You have labelled digits in {out}. Continue with `{label_command}`, or pass "
            "--overwrite, which refits the demo model and keeps your labels."
        )
    print(f"Writing printed and handwritten digits to {out}", file=sys.stderr)
    demo_images.write_images(out)
    directories = {role: out / role for role in ("source", "labeled", "unlabeled", "test")}
    options: dict[str, Any] = {**directories, "image_size": demo_images.IMAGE_SIZE}
    # With resume=True, a second run prints the stored result and overwrites nothing.
    model = fewshift.fit(**options, out=out / "model", resume=not overwrite, overwrite=overwrite)
    titles = {
        "source_only": "Before: printed digits only",
        "probe": f"With {demo_images.SHOTS} handwritten labels per digit",
        "model": f"After: unlabelled images too ({model.metrics['method']} with SLA)",
    }
    estimates = model.metrics["estimates"]
    rows = [[title, f"{estimates[name]['value']:.1%}"] for name, title in titles.items()]
    test_image_count = model.metrics["test"]["images"]
    flags = [
        argument
        for role, directory in directories.items()
        for argument in (f"--{role}", str(directory))
    ]
    flags += ["--image-size", str(demo_images.IMAGE_SIZE), "--out", str(out / "model")]
    header = [f"On {test_image_count} handwritten digits that no model saw", "accuracy"]
    print(display.format_table(header, rows))
    print(f"\nAll of that came from:\n  fewshift fit {shlex.join(flags)}")
    print(f"\nOpen {out / 'model' / 'report.html'} to see what happened.")
    print("\nOn your own images:")
    print("  fewshift fit --source SOURCE --labeled LABELED --unlabeled UNLABELED --out run")
    print(f"\nTo label more of these digits, and watch the model learn:\n  {label_command}")
