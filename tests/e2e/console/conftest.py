import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)
# The browser's own pages would double the cost of each tab. This replaces Playwright's list, which gave the last four.
UNUSED_FEATURES = (
    "InitialWebUI,PreloadTopChromeWebUI,SpareRendererForSitePerProcess,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,"
    "WebUIOmniboxPopup,WebUIReloadButton,MediaRouter,OptimizationHints,PaintHolding,Translate"
)
FLAGS = ["--disable-gpu", f"--disable-features={UNUSED_FEATURES}"]


# Playwright keeps an event loop running, which must be gone before another module's tests start their own.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """A script error, or a request to anywhere but the page's own server, fails the test."""
    trouble = []

    def check(request):
        if not request.is_navigation_request() and not request.url.startswith(("blob:", tab.url.partition("#")[0])):
            trouble.append(request.url)

    with browser.new_page(permissions=["clipboard-read", "clipboard-write"]) as tab:
        tab.on("pageerror", trouble.append)
        tab.on("console", lambda message: "Content Security" in message.text and trouble.append(message.text))
        tab.on("request", check)
        yield tab
    assert not trouble
