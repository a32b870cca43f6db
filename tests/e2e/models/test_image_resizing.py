"""`resize` and `fast_decode`, on photographs."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw, strings
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import Server, write_config

PHOTOGRAPH = Image.fromarray(load_sample_image("china.jpg"))
SQUARE, WIDE = [None, 224, 224, 3], [None, 96, 160, 3]
DECLARED = f"declared_inputs = {{'x': ('UINT8', {[-1, *WIDE[1:]]})}}\n"
MODELS = {
    "crop": ("FP32", SQUARE, {"resize": "crop"}),
    "crop-256": ("UINT8", SQUARE, {"resize": "Crop: 256"}),
    "deep-crop": ("UINT16", SQUARE, {"resize": "crop"}),
    "letterbox": ("FP32", WIDE, {"resize": "letterbox", "dynamic_batching": {"max_batch_size": 2}}),
    "auto": ("UINT8", [1, *WIDE[1:]], {"resize": "letterbox", "batch_size": "auto"}),
    "stretch": ("FP32", SQUARE, {}),
    "fast-stretch": ("FP32", SQUARE, {"fast_decode": True}),
    "fast-crop": ("FP32", SQUARE, {"resize": "crop", "fast_decode": True}),
    "fast-letterbox": ("FP32", WIDE, {"resize": "letterbox", "fast_decode": True}),
    "fast-any-size": ("UINT8", [None, None, None, 3], {"fast_decode": True}),
    "any-size": ("UINT8", [None, None, None, 3], {"resize": "crop"}),
    "unknown": ("UINT8", SQUARE, {"resize": "fit"}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resizing")
    config = {
        name: {"base_path": models.identity(folder / f"{name}.onnx", datatype, shape)} | settings
        for name, (datatype, shape, settings) in MODELS.items()
    }
    for name, members in (("python", DECLARED + "declared_outputs = {'y': ('UINT8', [-1] * 4)}"), ("vague", DECLARED)):
        path = handler(folder / f"{name}.py", "return [Tensor('y', np.asarray(inputs[0]))]", members)
        config[name] = {"base_path": path, "resize": "letterbox"}
    step = node("a", "letterbox", "y letterbox", x="request.x")
    pipelines = [pipeline("pipeline", step, y="a.y", letterbox="a.letterbox")]
    path = write_config(folder / "config.json", config, pipeline_config_list=pipelines)
    with Server("--config_path", path) as running:
        yield running


def encoded(image, format="PNG", orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(buffer := io.BytesIO(), format, exif=exif, compress_level=1, quality=90)
    return buffer.getvalue()


def bgr(image):
    return np.asarray(image)[..., ::-1]


def answer(server, model, *files, call=grpc_raw):
    return call(server, model, {"x": strings(*files)})


# The scaled sizes and the corners are those that torchvision's Resize and CenterCrop give.
@pytest.mark.parametrize(
    ("model", "size", "scaled", "corner"),
    [
        ("crop", (640, 427), (335, 224), (56, 0)),
        ("crop", (100, 151), (224, 338), (0, 57)),
        ("crop-256", (1920, 1080), (455, 256), (116, 16)),
        ("crop-256", (375, 500), (256, 341), (16, 58)),
        ("crop-256", (224, 224), (256, 256), (16, 16)),
    ],
)
def test_a_crop_is_within_one_level_of_scaling_the_whole_image_with_pillow(server, model, size, scaled, corner):
    image, (left, top) = PHOTOGRAPH.resize(size), corner
    expected = image.resize(scaled, Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
    np.testing.assert_allclose(answer(server, model, encoded(image))["y"][0].astype("f"), bgr(expected), atol=1)


def test_a_crop_keeps_sixteen_bits(server):
    file = cv2.imencode(".png", np.full((300, 500, 3), (1, 30001, 65535), np.uint16))[1].tobytes()
    assert np.unique(answer(server, "deep-crop", file)["y"].reshape(-1, 3), axis=0).tolist() == [[1, 30001, 65535]]


@pytest.mark.parametrize("model", ["letterbox", "auto", "python", "pipeline"])
def test_a_letterbox_is_centred_on_grey_and_the_reply_says_where(server, model):
    # The scaled sizes and the corners are those of Ultralytics' LetterBox.
    cases = {(640, 427): ((144, 96), (8, 0)), (700, 201): ((160, 46), (0, 25)), (31, 50): ((60, 96), (50, 0))}
    for call in BOTH_PROTOCOLS:
        reply = answer(server, model, *(encoded(PHOTOGRAPH.resize(size)) for size in cases), call=call)
        for y, mapping, (size, (scaled, corner)) in zip(reply["y"], reply["letterbox"], cases.items(), strict=True):
            expected = Image.new("RGB", (160, 96), (114, 114, 114))
            expected.paste(Image.fromarray(cv2.resize(np.asarray(PHOTOGRAPH.resize(size)), scaled)), corner)
            assert np.array_equal(y, bgr(expected))
            assert mapping.tolist() == pytest.approx([*corner, *np.divide(scaled, size)])


@pytest.mark.parametrize("model", ["letterbox", "fast-letterbox"])
def test_a_box_maps_back_to_the_upright_image(server, model):
    upright, box = Image.new("RGB", (1200, 1600)), (200, 400, 800, 1000)
    upright.paste("white", box)
    reply = answer(server, model, encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", orientation=6))
    rows, columns = np.nonzero(reply["y"][0, :, :, 0] > 128)
    found = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    left, top, across, down = reply["letterbox"][0]
    np.testing.assert_allclose((found - [left, top] * 2) / ([across, down] * 2), box, atol=1 / across)


def test_the_letterbox_output_is_in_the_metadata_and_leaves_pixels_as_they_are(server):
    described = server.get("/v2/models/letterbox")["outputs"][0]
    assert described == {"name": "letterbox", "datatype": "FP32", "shape": [-1, 4]}
    reply = grpc_raw(server, "letterbox", {"x": np.zeros((2, 96, 160, 3), "f")}, ["letterbox"])
    assert reply["letterbox"].tolist() == [[0, 0, 1, 1]] * 2


@pytest.mark.parametrize(("mode", "orientation"), [("RGB", 1), ("RGB", 6), ("L", 3), ("CMYK", 1)])
@pytest.mark.parametrize("model", ["stretch", "crop", "letterbox"])
def test_fast_decode_changes_a_large_jpeg_only_a_little(server, model, mode, orientation):
    file = encoded(PHOTOGRAPH.reduce(4).resize((1921, 1083)).convert(mode), "JPEG", orientation)
    fast, full = (answer(server, name, file)["y"] for name in (f"fast-{model}", model))
    assert 0 < np.abs(fast - full).mean() < 2


def test_fast_decode_leaves_alone_what_it_need_not_or_cannot_reduce(server):
    for file in (encoded(PHOTOGRAPH, "JPEG"), encoded(PHOTOGRAPH.resize((1000, 1000)))):
        assert np.array_equal(*(answer(server, name, file)["y"] for name in ("fast-stretch", "stretch")))
    file = encoded(PHOTOGRAPH, "JPEG", orientation=6)
    assert answer(server, "fast-any-size", file)["y"].shape[1:] == (640, 427, 3)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("any-size", "a fixed height and width, but 'x' is (-1,-1,-1,3)"),
        ("unknown", "expected stretch, letterbox, crop"),
        ("vague", "needs declared_outputs"),
    ],
)
def test_a_resize_that_cannot_be_followed_fails_the_model(server, model, reason):
    assert reason in server.failure(model)
