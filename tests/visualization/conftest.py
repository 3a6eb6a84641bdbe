import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import skip_missing_requirement, start_cli

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    ) or skip_missing_requirement("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a dialog or a request to another host."""
    context, errors = browser.new_context(viewport={"width": 1600, "height": 1000}), []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    context.on(
        "request",
        lambda request: (
            request.url.startswith(("file:", "data:", "blob:", "http://127.0.0.1")) or errors.append(request.url)
        ),
    )
    yield context.new_page()
    context.close()
    assert errors == []


@pytest.fixture
def start_dashboard():
    servers = []

    def start_server(path):
        servers.append(start_cli("dashboard", path, "--port", 0))
        url = servers[-1].stdout.readline().split()[1]
        assert [connection.laddr.ip for connection in servers[-1].net_connections()] == ["127.0.0.1"]
        return url

    yield start_server
    for server in servers:
        server.kill()
