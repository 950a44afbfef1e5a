import re
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from benchmarks.browser import COMMANDS, headless
from tests.api.conftest import agent, serve  # noqa: F401  (fixtures)
from tests.support import tiny
from tests.support.api import Server, write_agent
from tests.support.encoders import write_bert
from tests.support.sandbox import Sandbox
from tests.web.page import CONTEXT, LONG_NAME, QUOTA_BYTES, RECORD_REQUESTS, Script

POLICY = re.compile("Content.Security.Policy")  # in a message about what it has blocked

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session", params=COMMANDS)
def browser(request):
    with headless(request.param, {"dom.quotaManager.temporaryStorage.fixedLimit": QUOTA_BYTES // 1024}) as browser:
        yield browser


@pytest.fixture(scope="session")
def shared(tmp_path_factory, agent, small):  # noqa: F811
    """One scripted server and its sandbox, for the tests that look only at the page."""
    folder = tmp_path_factory.mktemp("web")
    sandbox = Sandbox(folder / "home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        sandbox.colibrid("add", small, f"--name={LONG_NAME}")
        sandbox.colibrid("add", write_agent(folder / "dense", **tiny.LLAMA))
        sandbox.colibrid("add", write_bert(folder / "encoder"))
        server = Server(sandbox, agent, "--seed=1", "--draft=0", f"--context={CONTEXT}", is_scripted=True)
        sandbox.client("atlas", "agent", "--tokens=60")
    yield server, sandbox
    with pytest.MonkeyPatch.context() as patch, closing(sandbox), closing(server):
        patch.setenv("COLIBRI_HOME", str(sandbox.home))


@pytest.fixture
def server(shared):
    return shared[0]


@pytest.fixture
def script(shared):
    script = Script(*shared)
    script.say("Fine.")
    yield script
    script.resume()


@pytest.fixture
def visit(browser):
    """Every page must get by without an error in its scripts, and without any other host.

    Each is a new user's, unless it is another tab `beside` a page. `before` is a script to run ahead of the page's own.
    """
    faults = []

    def visit(server, view="", beside=None, before="", **options):
        context = beside.context if beside else contexts.enter_context(browser.new_context(**options))
        page = context.new_page()
        page.add_init_script(RECORD_REQUESTS + before)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on(
            "request",
            lambda request: request.url.removeprefix("blob:").startswith(server.url) or faults.append(request.url),
        )
        page.on("console", lambda message: POLICY.search(message.text) and faults.append(message.text))
        page.goto(f"{server.url}/#/{view}")
        return page

    with ExitStack() as contexts:
        yield visit
    assert not faults


@pytest.fixture
def page(visit, server, script):
    page = visit(server, "chat")
    expect(page.locator("#model")).to_have_value("agent")
    return page
