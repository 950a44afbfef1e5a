from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium
from tests.api.conftest import agent, serve  # noqa: F401  (fixtures)

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Every page must get by without an error in its scripts, and without any other host."""
    faults = []

    def visit(server, view="", **options):
        page = pages.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.goto(f"{server.url}/#/{view}")
        return page

    with ExitStack() as pages:
        yield visit
    assert not faults
