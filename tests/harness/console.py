"""What a person does in the console."""

import base64
import subprocess
import sys
from urllib.parse import urlencode

from playwright.sync_api import expect

from harness.server import require_curl

_MAKE_FILES = """files => {
    const transfer = new DataTransfer();
    for (const [name, text] of files) {
        transfer.items.add(new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))], name));
    }
    return transfer;
}"""


def go(page, server, model=None, heading=None):
    page.goto(f"http://{server.rest_address}/#{urlencode({'model': model}) if model else ''}")
    expect(page.locator("h2")).to_have_text(heading or model or "Overview")
    return page


def part(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def listed(page, name):
    return page.locator("#models a", has=page.get_by_text(name, exact=True))


def start(page, text=None):
    if text is not None:
        page.locator("textarea").first.fill(text)
    page.get_by_role("button", name="Send").click()


def send(page, text=None):
    """Gives the section with the answer, once the request has ended."""
    start(page, text)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return part(page, "Answer")


def mistake(page, text=None):
    """Gives what the form says of a request that it will not send."""
    start(page, text)
    return page.locator("#mistake")


def drop(page, *paths):
    files = [(path.name, base64.b64encode(path.read_bytes()).decode()) for path in paths]
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": page.evaluate_handle(_MAKE_FILES, files)})


def copied(page, button):
    page.get_by_role("button", name=button).click()
    return page.evaluate("navigator.clipboard.readText()")


def saved(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=f"Save {name}").click()
    assert download.value.suggested_filename == name
    return download.value.path().read_bytes()


def snippet(page, language):
    text = page.locator(f"#{language.lower()}")
    if not text.is_visible():
        page.get_by_text(f"The same with {language}").click()
    expect(text).to_contain_text("http://")
    return copied(page, f"Copy the {language} snippet")


def run_snippets(page, folder):
    """What the curl command and the Python program print."""
    require_curl()
    commands = ["sh", "-c", snippet(page, "curl")], [sys.executable, "-c", snippet(page, "Python")]
    return [subprocess.check_output(command, cwd=folder, text=True) for command in commands]
