import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewshift.data.images import scan_images
from fewshift.data.preprocessing import Preprocessing
from fewshift.networks.image_sets import FeatureSet
from fewshift.networks.streams import Stream, StreamId


def create_indexed_dataset(image_count):
    return FeatureSet(torch.arange(float(image_count))[:, None].repeat(1, 50), dropout=0.5)


@given(st.integers(2, 60), st.integers(2, 30), st.integers(0, 99))
def test_epoch_has_full_batches_without_duplicates_and_is_stateless(image_count, batch_size, seed):
    stream = Stream(create_indexed_dataset(image_count), StreamId.SOURCE, seed, batch_size)
    expected_batch_size = min(image_count, batch_size)
    steps = range(1, image_count // expected_batch_size + 1)
    epoch = [stream.sample_indices(step).tolist() for step in steps]
    assert {len(batch) for batch in epoch} == {expected_batch_size}
    assert len({index for batch in epoch for index in batch}) == expected_batch_size * len(epoch)
    stream.sample_indices(1000)
    assert stream.sample_indices(1).tolist() == epoch[0]


def test_shuffle_order_differs_by_epoch_stream_and_seed():
    orders = {
        tuple(Stream(create_indexed_dataset(24), stream_id, seed, 24).sample_indices(step))
        for stream_id in StreamId
        for seed in (0, 1)
        for step in (1, 2)
    }
    assert len(orders) == 4 * len(StreamId)


def test_labels_align_with_images_and_strong_augmentation_is_resampled():
    batch = Stream(create_indexed_dataset(40), StreamId.SOURCE, 0, 8).sample_labeled_batch(
        3, torch.arange(40)
    )
    assert batch.weak()[:, 0].tolist() == batch.labels.tolist()
    assert not torch.equal(batch.strong(), batch.strong())


def test_preprocessing_resizes_without_cropping():
    pixels = np.zeros((20, 200, 3), np.uint8)
    pixels[:, :10, 0] = pixels[:, -10:, 2] = 255
    preprocessing = Preprocessing((16, 40), (0.5, 0.5, 0.5), (0.25, 0.25, 0.25), "bilinear")
    (resized,) = preprocessing.resize_and_crop(scan_images([Image.fromarray(pixels)])[0])
    inputs = preprocessing.normalize(resized[None])
    assert inputs.shape == (1, 3, 16, 40)
    assert inputs[0, :, 8, [0, -1]].tolist() == [[2, -2, -2], [-2, -2, 2]]
