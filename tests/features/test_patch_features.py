"""Tiled patch tokens and occlusion maps, on the first blocks of DINOv2."""

import numpy as np
import pytest
from PIL import Image

from fewshift import InputError
from fewshift.data.images import scan_images
from fewshift.features.description import Tiling
from fewshift.features.dinov2 import read_dinov2
from fewshift.features.encoder import Encoder
from fewshift.features.occlusion import OcclusionMapper
from fewshift.features.onnx_engine import generate_probe_images
from fewshift.features.onnx_graph import GraphWriter, make_model
from fewshift.features.onnx_session import open_session
from fewshift.features.tiles import PatchEncoder, select_tiling
from fewshift.model.heatmaps import resize_map
from fewshift.options.loading import load_settings

TILE_SIZE = 84, 112
TILING = Tiling(rows=3, columns=2, block=2)


@pytest.fixture(scope="module")
def encoder():
    options = load_settings({"source": "s", "image_size": TILE_SIZE}).encoder
    description, weights = read_dinov2(options)
    weights = {k: v for k, v in weights.items() if k[:7] != "blocks." or int(k.split(".")[1]) < 4}
    return Encoder(description.model_copy(update={"pooled_blocks": (2, 3)}), weights, "cpu")


def replace_description(encoder, **changes):
    return Encoder(encoder.description.model_copy(update=changes), encoder.weights, "cpu")


@pytest.mark.parametrize(
    ("size", "expected"),
    [((30, 30), (1, 1)), ((300, 100), (3, 1)), ((340, 500), (2, 3)), ((9000, 9000), (4, 4))],
)
def test_tile_count_grows_with_frame_size_up_to_a_limit(encoder, size, expected):
    tiling = select_tiling([size, size, (5, 5000)], encoder)
    assert (tiling.rows, tiling.columns, tiling.block) == (*expected, 3)


def test_tokens_are_those_of_each_tile_in_frame_order(encoder):
    patch_encoder = PatchEncoder(encoder, TILING)
    frame = generate_probe_images(patch_encoder.preprocessing.size, 1)[0]
    tokens = patch_encoder.run(frame).reshape(*patch_encoder.grid, -1)
    expected_mean = encoder.engine.run(frame[None, 84:168, 112:])[0, 384:768]
    np.testing.assert_allclose(tokens[6:12, 8:].mean(axis=(0, 1)), expected_mean, atol=1e-4)


def test_exported_graph_equals_engine_in_int8(encoder):
    patch_encoder, graph = (
        PatchEncoder(
            replace_description(encoder, precision="int8"),
            TILING.model_copy(update={"smoothing": 0.3}),
        ),
        GraphWriter(),
    )
    preprocessing, output = patch_encoder.preprocessing, patch_encoder.write_graph(graph, "frames")
    shapes = {"frames": ["batch", 3, *preprocessing.size]}, {output: ["batch", None, 384]}
    session = open_session(make_model(graph.build_graph(*shapes)).SerializeToString())
    frames = generate_probe_images(preprocessing.size, 2)
    (actual,) = session.run(None, {"frames": preprocessing.normalize(frames)})
    np.testing.assert_allclose(actual, list(map(patch_encoder.run, frames)), atol=1e-3)


def test_tokens_are_cached_and_leave_signatures_unchanged(encoder, tmp_path):
    Image.fromarray(generate_probe_images((90, 60), 1)[0]).save(file := tmp_path / "frame.png")
    images = scan_images([str(file)])
    (first,) = PatchEncoder(encoder, TILING).iterate_tokens(images, store=True)
    file.unlink()
    (cached,) = PatchEncoder(encoder, TILING).iterate_tokens(images, store=False)
    np.testing.assert_array_equal(first, cached)
    assert (first.dtype, first.shape, images[0].signature) == (np.float16, (1, 18 * 16, 384), b"")
    with pytest.raises(InputError, match=r"Cannot read .*frame\.png"):
        next(
            PatchEncoder(encoder, Tiling(rows=1, columns=1, block=2)).iterate_tokens(images, False)
        )


def test_occlusion_map_peaks_at_the_object_that_the_score_detects(encoder):
    background = np.full((*TILE_SIZE, 3), 128, np.uint8)
    pixels, mapper = background.copy(), OcclusionMapper(encoder)
    pixels[14:28, 70:84] = 255, 0, 0
    with_object, without_object = encoder.engine.run(np.stack([pixels, background]))
    np.testing.assert_allclose(mapper.compute_masked_features(pixels)[0], with_object, atol=1e-3)
    for columns in (slice(384), slice(384, None)):  # the class token, and the patch statistics
        direction = (with_object - without_object)[columns]
        patch_map = mapper.compute_map(pixels, lambda rows, c=columns, d=direction: rows[:, c] @ d)
        peak = np.unravel_index(patch_map.argmax(), patch_map.shape)
        assert np.abs(np.subtract(peak, (1, 5))).max() <= 1


def test_other_backbones_get_no_map_and_no_tiles(encoder):
    other = replace_description(encoder, architecture={"timm": "resnet18"})
    for create in (OcclusionMapper, lambda each: PatchEncoder(each, TILING)):
        with pytest.raises(InputError, match="needs a single DINOv2 as --backbone; got resnet18"):
            create(other)


def test_resized_map_has_its_minimum_outside_a_centre_crop():
    resized = resize_map(np.array([[1, 2], [2, 2]], np.float32), (32, 16), centre_crop=True)
    assert resized.shape == (16, 32)
    assert (resized[-1, -1], resized[-2, -3]) == (1, 2)
