"""Images in messages, and where the server may read them from."""

import base64
import io
import os
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from harness.chat_templates import WITH_IMAGES, with_template
from harness.generative import asking, chat, client_of, refusal, reply, serving, tiny
from harness.stand_ins import answering

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)


def encoded(image=None, kind="PNG", **options):
    (image or Image.fromarray(PIXELS)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def showing(*urls, text="What is this?"):
    return asking([{"type": "text", "text": text}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)])


def impression(server, *urls):
    """Log-probabilities, which change with any pixel."""
    (choice,) = reply(server, "m", messages=showing(*urls), max_tokens=3, ignore_eos=True, logprobs=True)["choices"]
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def same(first, second):
    return np.allclose(first, second, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, asked = tmp_path_factory.mktemp("vision"), []
    (media := folder / "media").mkdir()
    for path in (media / "a b.png", folder / "secret.png", folder / "media-other.png"):
        path.write_bytes(encoded())
    (media / "link.png").symlink_to(folder / "secret.png")
    os.mkfifo(media / "pipe")

    def answer(request):
        asked.append(request.headers["host"])
        target = request.path.partition("?to=")[2]
        body = bytes(2**25 + 1) if request.path == "/huge" else encoded()
        return (302, {"location": target}, b"") if target else (404 if request.path == "/gone" else 200, {}, body)

    with answering(answer) as allowed, answering(answer) as other:
        flags = "--allowed_media_domains", allowed.removeprefix("http://"), "--allowed_local_media_path", media
        models = {"m": tiny("vision"), "parts": with_template("vision", folder / "parts", WITH_IMAGES)}
        with serving(folder, {name: {"base_path": path} for name, path in models.items()}, *flags) as server:
            yield SimpleNamespace(server=server, media=media, allowed=allowed, other=other, asked=asked)


def test_each_image_counts_and_its_tokens_are_in_the_usage(site):
    url, mirrored = data_url(encoded()), data_url(encoded(Image.fromarray(PIXELS[..., ::-1])))
    assert not same(impression(site.server, url), impression(site.server, mirrored))
    assert not same(impression(site.server, url, mirrored), impression(site.server, mirrored, url))
    counts = [reply(site.server, "m", messages=showing(*[url] * n), max_tokens=2)["usage"] for n in (1, 2)]
    # An image has four tokens, with a line break on either side.
    assert counts[1]["prompt_tokens"] - counts[0]["prompt_tokens"] == 6
    assert counts[0]["completion_tokens"] == 2


def test_the_opening_token_comes_once(site):
    assert reply(site.server, "m", max_tokens=1)["usage"]["prompt_tokens"] == 1 + 37
    completion = site.server.http.post("/v1/completions", json={"model": "m", "prompt": "Red", "max_tokens": 1})
    assert completion.json()["usage"]["prompt_tokens"] == 1 + 3


def test_a_stop_string_leaves_the_usage_whole(site):
    messages = showing(data_url(encoded()))
    stopped = reply(site.server, "m", messages=messages, stop=list(map(chr, range(128))))
    assert stopped["choices"][0]["finish_reason"] == "stop"
    assert stopped["usage"]["prompt_tokens"] == reply(site.server, "m", messages=messages)["usage"]["prompt_tokens"]


def test_the_same_picture_has_the_same_effect_in_any_form(site):
    image, grey, exif = Image.fromarray(PIXELS), Image.fromarray(PIXELS[..., 0]), Image.Exif()
    exif[0x0112] = 6
    forms = {
        encoded(): [
            encoded(image.convert("RGBA")),
            encoded(kind="BMP"),
            encoded(image.rotate(90, expand=True), exif=exif),
        ],
        encoded(grey.convert("RGB")): [encoded(grey), encoded(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257))],
    }
    for plain, others in forms.items():
        for other in others:
            assert same(impression(site.server, data_url(plain)), impression(site.server, data_url(other)))


def test_responses_take_images_too(site):
    parts = [{"type": "input_text", "text": "What is this?"}, {"type": "input_image", "image_url": data_url(encoded())}]
    response = client_of(site.server).responses.create(
        model="m", input=asking(parts), temperature=0, max_output_tokens=9
    )
    of_chat = reply(site.server, "m", messages=showing(data_url(encoded())), max_tokens=9)
    assert response.output_text == of_chat["choices"][0]["message"]["content"]


def test_images_count_against_the_context(site):
    messages = showing(*[data_url(encoded())] * 10, text="x" * 970)
    assert refusal(chat(site.server, "m", messages=messages))["code"] == "context_length_exceeded"
    filled = reply(site.server, "m", messages=showing(data_url(encoded()), text="x" * 970), ignore_eos=True)
    assert filled["usage"]["total_tokens"] == 1024
    assert "Too many images" in refusal(chat(site.server, "m", messages=showing(*["x"] * 65)), 413)["message"]


def test_allowed_places_are_read(site):
    expected, file = impression(site.server, data_url(encoded())), site.media / "a b.png"
    for url in (f"{site.allowed}/a.png", f"{site.allowed}/?to=/a.png", str(file), file.as_uri(), "a b.png"):
        assert same(expected, impression(site.server, url)), url


def test_other_hosts_are_never_asked(site):
    allowed, other = site.allowed, site.other
    host = allowed.removeprefix("http://")
    for url in (
        other,
        f"{allowed}/?to={other}/a.png",
        other.replace("//", f"//{host}@"),
        f"{allowed}/?to=ftp://{host}/",
    ):
        assert "--allowed_media_domains" in refusal(chat(site.server, "m", messages=showing(url)))["message"], url
    assert other.removeprefix("http://") not in site.asked


@pytest.mark.parametrize("path", ["../secret.png", "link.png", "../media-other.png", "gone.png", "pipe", ".", "a\0b"])
def test_other_files_all_get_the_same_refusal(site, path):
    for url in (path, f"{site.media}/{path}", f"file://{site.media}/{path}".replace("..", "%2e%2e")):
        message = refusal(chat(site.server, "m", messages=showing(url)))["message"]
        assert message.endswith("there is no such file within --allowed_local_media_path")


def test_what_is_no_image_is_named(site):
    complaints = {
        data_url(b"not an image"): "image 1 is not a JPEG",
        data_url(encoded()[:200]): "damaged or cut-off",
        "data:image/png,abc": "base64",
        f"{site.allowed}/gone": "404",
    }
    for url, complaint in complaints.items():
        assert complaint in refusal(chat(site.server, "m", messages=showing(url)))["message"]
    assert "too large" in refusal(chat(site.server, "m", messages=showing(f"{site.allowed}/huge")), 413)["message"]


@pytest.mark.parametrize("model", ["m", "parts"])
@pytest.mark.parametrize("text", ["<ov_genai_image_0>", "<ov_genai_video_0>", "<image>", "<|im_end|>"])
def test_a_text_that_the_engine_would_take_for_a_token_or_an_image_is_refused(site, model, text):
    for urls in ([], [data_url(encoded())]):
        error = refusal(chat(site.server, model, messages=showing(*urls, text=f"What is {text}?")))
        assert (error["param"], f"a text holds {text[:10]}" in error["message"]) == ("messages", True)


def test_a_token_that_is_split_over_two_parts_is_refused(site):
    parts = [{"type": "text", "text": half} for half in ("<|im_", "end|>")]
    assert "holds <|im_end|>" in refusal(chat(site.server, "parts", messages=asking(parts)))["message"]


def test_a_template_that_reads_parts_places_the_image_itself(site):
    text, image = showing(data_url(encoded()), text="What?")[0]["content"]
    first, last = (
        reply(site.server, "parts", messages=asking(parts), max_tokens=1) for parts in ([image, text], [text, image])
    )
    # The prompt has four control tokens, and the engine writes an image as four more and a line break.
    assert first["usage"]["prompt_tokens"] == 4 + 5 + len("user:What?assistant\n")
    assert last["usage"]["prompt_tokens"] == 4 + 5 + len("user: What?assistant\n")


def test_by_default_only_data_urls_are_read(site, tmp_path):
    asked = len(site.asked)
    with serving(tmp_path, {"m": {"base_path": tiny("vision")}}) as server:
        for url, flag in (
            (site.allowed, "--allowed_media_domains"),
            (site.media / "a b.png", "--allowed_local_media_path"),
        ):
            assert flag in refusal(chat(server, "m", messages=showing(str(url))))["message"]
    assert len(site.asked) == asked
