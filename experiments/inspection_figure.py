"""Draw `docs/images/inspection.png`: the heat maps of a model of generated brushed metal."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import fewshift

SIDE, GAP, CAPTION_HEIGHT = 224, 8, 26
OUTPUT = Path(__file__).parents[1] / "docs" / "images" / "inspection.png"


def draw_part(rng, is_defective, brightness):
    """Every part has a faint stain, and a defective one also has a crack."""
    streaks = Image.fromarray(rng.normal(0, 12, (SIDE, 6)).astype(np.float32)).resize((SIDE, SIDE))
    distances = np.linalg.norm(np.indices((SIDE, SIDE)).T - rng.uniform(0, SIDE, 2), axis=2)
    pixels = rng.normal(brightness + np.asarray(streaks), 4) - 35 * np.exp(-((distances / 22) ** 2))
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
    if is_defective:
        vertices = rng.uniform(35, SIDE - 55, 2) + rng.normal(3, 4, (7, 2)).cumsum(axis=0)
        ImageDraw.Draw(image).line(vertices.ravel().tolist(), (70, 70, 70), 2)
    return image


def fit_model(rng, directory):
    for role, count, brightness in (("source", 6, 120), ("unlabeled", 12, 175)):
        for name in ("good", "crack"):
            (directory / role / name).mkdir(parents=True)
            for index in range(count):
                part = draw_part(rng, name == "crack", brightness)
                part.save(directory / role / name / f"{index}.png")
    return fewshift.fit(
        directory / "source", unlabeled=directory / "unlabeled", normal_class="good"
    )


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        model = fit_model(rng, Path(temporary))
    parts = [draw_part(rng, index < 3, 175) for index in range(4)]
    figure = Image.new("RGB", (4 * (SIDE + GAP) - GAP, 2 * SIDE + GAP + CAPTION_HEIGHT), "white")
    images, labels = model.scan_images(parts), model.predict(parts)
    for index, (part, image, label) in enumerate(zip(parts, images, labels, strict=True)):
        left = index * (SIDE + GAP)
        figure.paste(part, (left, 0))
        figure.paste(model.draw_heatmap(image, label), (left, SIDE + GAP))
        position, font = (left, 2 * SIDE + GAP + 4), ImageFont.load_default(16)
        ImageDraw.Draw(figure).text(position, f"predicted: {label}", "black", font)
    figure.quantize(128).save(OUTPUT, optimize=True)
