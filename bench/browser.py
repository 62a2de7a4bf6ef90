"""Launch the system's Chromium for Playwright."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def launch_chromium():
    """Yield a headless Playwright browser that runs the `chromium` on PATH."""
    with sync_playwright() as playwright:
        chromium_args = ["--disable-gpu", "--disable-quic"]  # Playwright already disables background networking.
        with closing(
            playwright.chromium.launch(executable_path=shutil.which("chromium"), args=chromium_args)
        ) as browser:
            yield browser
