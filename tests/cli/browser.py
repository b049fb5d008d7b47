"""Headless Chromium that can reach nothing but loopback."""

import contextlib
import shutil
import urllib.parse

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def _is_elsewhere(url):
    parts = urllib.parse.urlsplit(url)
    return parts.hostname != (None if parts.scheme in ("file", "blob") else "127.0.0.1")


@contextlib.contextmanager
def open_page(width=1280, height=800):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        context = browser.new_context(viewport={"width": width, "height": height}, service_workers="block")
        context.route(_is_elsewhere, lambda route: route.abort())
        context.set_default_timeout(120_000)
        yield context.new_page()
        browser.close()
