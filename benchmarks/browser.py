"""Headless browsers, for the dashboard's benchmark and its tests. They are the system's own: none is downloaded."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

COMMANDS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox", "firefox-esr")}


@contextmanager
def headless(name: str, firefox_preferences: dict[str, Any] | None = None) -> Iterator[Any]:
    """The browser that CHROMIUM or FIREFOX names, or else the one on PATH."""
    from playwright.sync_api import sync_playwright

    commands = (os.environ.get(name.upper(), ""), *COMMANDS[name])
    if not (path := next(filter(None, map(shutil.which, commands)), None)):
        raise SystemExit(f"This needs {name.title()}. Install it, or set {name.upper()} to its path")
    with sync_playwright() as playwright:
        if name == "chromium":
            browser = playwright.chromium.launch(executable_path=path, args=["--no-proxy-server", "--disable-quic"])
        else:  # this channel drives an unpatched Firefox, through WebDriver BiDi
            preferences = {"network.proxy.type": 0} | (firefox_preferences or {})
            browser = playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=preferences
            )
        with closing(browser):
            yield browser
