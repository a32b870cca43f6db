import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from harness import models
from harness.calls import BOTH_PROTOCOLS, Refused, grpc_raw, grpc_typed, refusal, strings
from harness.server import Server, write_config

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
RED = Image.new("RGB", (30, 20), "red")
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP"]
MODELS = {
    "any-size": ("UINT8", [None, None, None, 3], {}),
    "as-stored": ("UINT8", [None, None, None, 3], {"exif_rotation": False}),
    "UINT8": ("UINT8", [None, 8, 12, 3], {}),
    "FP32": ("FP32", [None, 8, 12, 3], {}),
    "FP16": ("FP16", [None, 8, 12, 3], {}),
    "INT32": ("INT32", [None, 8, 12, 3], {}),
    "INT8": ("INT8", [None, 8, 12, 3], {}),
    "planar": ("UINT8", [None, 3, None, None], {}),
    "declared": ("UINT8", [1, 3, 3, 3], {"layout": "NCHW"}),
    "ranged": ("UINT8", [1, 1, 1, 3], {"shape": "(1:2,10:16,10:64,3)"}),
    "auto": ("UINT8", [1, 4, 4, 3], {"shape": "auto"}),
    "grey": ("UINT8", [None, None, None, 1], {}),
    "alpha": ("UINT8", [None, None, None, 4], {}),
    "UINT16": ("UINT16", [None, None, None, 3], {}),
    "deep-FP32": ("FP32", [None, None, None, 3], {"precision": "UINT16:FP32"}),
    "no-image": ("FP32", [None, 7, 7, 7], {}),
    "flat": ("FP32", [None, 7], {}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    config = {
        name: {"base_path": models.identity(folder / f"{name}.onnx", datatype, shape)} | settings
        for name, (datatype, shape, settings) in MODELS.items()
    }
    with Server("--config_path", write_config(folder / "config.json", config), "--max_request_bytes", 2**25) as running:
        yield running


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def decoded(server, model, *files, call=grpc_raw):
    return call(server, model, {"x": strings(*files)})["y"]


def bgr(image):
    return np.asarray(image.convert("RGB"))[..., ::-1]


@pytest.mark.parametrize("call", [*BOTH_PROTOCOLS, grpc_typed])
def test_red_is_the_last_channel(server, call):
    y = decoded(server, "any-size", encoded(RED), call=call)
    assert (y.shape, y[0, 0, 0].tolist()) == ((1, 20, 30, 3), [0, 0, 255])


@pytest.mark.parametrize("datatype", ["UINT8", "FP32"])
@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_a_mixed_batch_is_resized_to_opencvs_pixels(server, call, datatype):
    files = [encoded(PICTURE.resize((10 + 9 * index, 20)), format) for index, format in enumerate(FORMATS)]
    y = decoded(server, datatype, *files, call=call)
    for file, actual in zip(files, y, strict=True):
        pixels = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR).astype(y.dtype)
        assert np.array_equal(actual, cv2.resize(pixels, (12, 8), interpolation=cv2.INTER_LINEAR))


@pytest.mark.parametrize("datatype", ["FP16", "INT32"])
def test_types_that_opencv_cannot_resize(server, datatype):
    expected = cv2.resize(bgr(PICTURE).astype("f"), (12, 8))
    np.testing.assert_allclose(decoded(server, datatype, encoded(PICTURE))[0], expected, atol=0.5)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("L", "PNG"),
        ("1", "PNG"),
        ("P", "PNG"),
        ("LA", "PNG"),
        ("RGBA", "PNG"),
        ("RGBA", "WEBP"),
        ("P", "BMP"),
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
    ],
)
def test_other_colour_modes_get_the_models_channels(server, mode, format):
    file = encoded(RED.convert(mode), format, lossless=True, quality=100)
    original = Image.open(io.BytesIO(file))
    np.testing.assert_allclose(decoded(server, "any-size", file)[0], bgr(original), atol=2)
    np.testing.assert_allclose(decoded(server, "grey", file)[0, ..., 0], np.asarray(original.convert("L")), atol=2)
    assert (decoded(server, "alpha", file)[..., 3] == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(server, format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    file = encoded(PICTURE, format, exif=exif, lossless=True, quality=100, subsampling=0)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    np.testing.assert_allclose(decoded(server, "any-size", file)[0], bgr(upright), atol=4)
    if format != "TIFF":
        np.testing.assert_allclose(decoded(server, "as-stored", file)[0], bgr(PICTURE), atol=4)


def test_the_size_and_layout_follow_the_port(server):
    file = encoded(PICTURE)
    assert np.array_equal(decoded(server, "planar", file)[0], bgr(PICTURE).transpose(2, 0, 1))
    assert decoded(server, "declared", encoded(RED))[0, :, 0, 0].tolist() == [0, 0, 255]
    assert decoded(server, "ranged", file, encoded(RED.resize((5, 5)))).shape == (2, 16, 30, 3)
    assert np.array_equal(decoded(server, "auto", file)[0], bgr(PICTURE))


def png_declaring(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    file = encoded(RED)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
@pytest.mark.parametrize(
    ("model", "second", "status", "expected"),
    [
        ("UINT8", b"", 400, "element 1 of input 'x' is not a JPEG"),
        ("UINT8", b"cGxhaW4gdGV4dA==", 400, "element 1 of input 'x' is not a JPEG"),
        ("UINT8", encoded(RED, "GIF"), 400, "element 1 of input 'x' is not a JPEG"),
        *[("UINT8", encoded(PICTURE, format)[:-200], 400, "element 1 of input 'x' is") for format in FORMATS],
        ("UINT8", png_declaring(50000, 50000), 413, "element 1 of input 'x' is 50000x50000"),
        ("UINT8", png_declaring(8000, 8000), 413, "element 1 of input 'x' needs 192000000 bytes"),
        ("UINT8", encoded(Image.fromarray(np.full((4, 4), 999, np.uint16))), 400, "999 does not fit UINT8"),
        ("INT8", encoded(RED), 400, "255 does not fit INT8"),
        ("any-size", encoded(RED.resize((5, 5))), 400, "element 1 of input 'x' is 5x5 and element 0 is 30x20"),
        ("declared", encoded(RED), 400, "Invalid input batch size - Expected: 1 images; Actual: 2"),
        ("no-image", encoded(RED), 400, "1, 3 or 4 channels"),
        ("flat", encoded(RED), 400, "Expected: FP32; Actual: BYTES"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_element(server, call, model, second, status, expected):
    refused = refusal(decoded, server, model, encoded(RED), second, call=call)
    assert refused.status == status, refused
    assert expected in refused.text


@given(st.sampled_from(FORMATS), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_files_never_give_a_server_error(server, format, changes):
    file = bytearray(encoded(PICTURE, format))
    for position, byte in changes:
        file[position] = byte
    try:
        assert decoded(server, "FP32", bytes(file)).shape == (1, 8, 12, 3)
    except Refused as refused:
        assert refused.status in (400, 413)


def sixteen_bits(suffix, *channels):
    return cv2.imencode(suffix, np.full((8, 12, len(channels)), channels, np.uint16) * 257)[1].tobytes()


@pytest.mark.parametrize("model", ["UINT8", "FP32", "INT32"])
@pytest.mark.parametrize(
    "file",
    [
        sixteen_bits(".png", 50, 100, 200),
        sixteen_bits(".tiff", 50, 100, 200),
        sixteen_bits(".png", 50, 100, 200, 128),
        sixteen_bits(".tiff", 50, 100, 200, 128),
        encoded(Image.new("RGBA", (12, 8), (200, 100, 50, 128)), "TIFF"),
        encoded(Image.new("RGBA", (12, 8), (200, 100, 50, 128)), "TIFF", compression="tiff_lzw"),
        encoded(Image.new("RGBA", (12, 8), (200, 100, 50, 128)), "PNG"),
        encoded(Image.new("RGBA", (12, 8), (200, 100, 50, 128)), "WEBP", lossless=True),
    ],
    ids=lambda _: "",
)
def test_a_colour_is_the_same_at_any_depth_and_transparency(server, model, file):
    assert decoded(server, model, file)[0, 0, 0].tolist() == [50, 100, 200]


def test_a_transparent_tiff_is_turned_upright_and_keeps_its_alpha(server):
    picture = PICTURE.copy()
    picture.putalpha(77)
    (exif := Image.Exif())[274] = 6
    y = decoded(server, "alpha", encoded(picture, "TIFF", exif=exif))[0]
    assert np.array_equal(y, np.asarray(picture.rotate(-90, expand=True))[..., [2, 1, 0, 3]])


@pytest.mark.parametrize("model", ["UINT16", "deep-FP32"])
def test_an_input_of_sixteen_bits_keeps_them(server, model):
    assert decoded(server, model, sixteen_bits(".png", 50, 100, 200))[0, 0, 0].tolist() == [12850, 25700, 51400]
    assert decoded(server, model, sixteen_bits(".png", 50))[0, 0, 0].tolist() == [12850] * 3


def test_deep_grey_is_not_guessed_at(server):
    refused = refusal(decoded, server, "FP32", sixteen_bits(".png", 50))
    assert refused.status == 400
    assert '"precision": "UINT16:FP32"' in refused.text
