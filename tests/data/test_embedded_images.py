"""A dataset's embedded images: decoded in other processes, kept out of memory, and unchanged for whoever reads them."""

import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from tests.support import tiny_vision
from verl_like import DataError
from verl_like.chat.images import ImageStore
from verl_like.data import image_loader, images
from verl_like.data.location import RowLocation
from verl_like.data.rows import read_rows
from verl_like.models.loading import ModelSource
from verl_like.models.vision import processor

NUM_ROWS = 60


def bitmap(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(200, 200 + seed, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "BMP")
    return buffer.getvalue()


def list_records(changes=()):
    for index in range(NUM_ROWS):
        record = {"prompt": f"<image>{index}", "images": [{"bytes": bitmap(index), "path": None}]}
        if isinstance(change := dict(changes).get(index, {}), Exception):
            raise change
        yield RowLocation("file", index), record | change


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(image_loader, "_ROWS_BEFORE_FORKING", 2)
    monkeypatch.setattr("verl_like.data.process_pool._MAX_PROCESSES", 2)


def test_the_reader_neither_decodes_nor_keeps_the_images(monkeypatch, tmp_path):
    changes = {10: {"images": None}, 20: {"images": [Image.new("RGB", (3, 2))]}}
    decoded, open_image = [], images.open_image
    monkeypatch.setattr(images, "open_image", lambda content: decoded.append(len(content)) or open_image(content))
    rows = read_rows([list_records(changes)])
    assert len(decoded) == 3  # Before the fork, and the PIL image.

    monkeypatch.setattr(image_loader, "_ROWS_BEFORE_FORKING", NUM_ROWS)
    tracemalloc.start()
    try:
        serial = read_rows([list_records(changes)], keeps_columns=False)
        held = list(serial)
        after_reading = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        (store := ImageStore(tmp_path)).add(image for row in held for image in row.images)
        while_storing = tracemalloc.get_traced_memory()[1] - after_reading
    finally:
        tracemalloc.stop()
    assert after_reading < 5 * len(bitmap(0)) and while_storing < len(bitmap(0))
    assert (rows.rows_checksum, rows.questions_checksum) == (serial.rows_checksum, serial.questions_checksum)

    for index in (0, 9, 11, 21, NUM_ROWS - 1):
        [image], content = rows[index].images, bitmap(index)
        assert image.size == (200 + index, 200)
        assert image.content() == store.path(image.key).read_bytes() == content
        assert pickle.loads(pickle.dumps(image)).source == content  # As a reward process gets it.
        assert copy.deepcopy(image).source is image.source
        assert rows[index].to_record()["images"] == [{"bytes": content, "path": None}]


@pytest.mark.parametrize("later", [{"prompt": 1}, DataError("The file is cut off.")])
def test_the_first_bad_row_is_named(later):
    with pytest.raises(DataError, match=r"row 5 .*: images\[0\]: it is damaged or cut off"):
        read_rows([list_records({5: {"images": [bitmap(5)[:999]]}, 6: later})])


def test_other_processes_find_the_tokens_of_each_size(monkeypatch, tmp_path):
    monkeypatch.setattr(processor, "_SIZES_PER_TASK", 2)
    tiny_vision.save_model(tmp_path, "qwen2_5_vl")
    source = ModelSource(str(tmp_path), images=processor.ImageSettings(tmp_path))
    prepared, plain = source.image_processor(), source.image_processor()
    sizes = [(28, 28), (56, 28), (28, 56), (112, 84)]
    prepared.prepare_expansions([*sizes, (9000, 1)])  # The processor refuses the last.
    monkeypatch.setattr(prepared, "_process", None)
    assert list(map(prepared.expansion, sizes)) == list(map(plain.expansion, sizes))
