"""Chromium, and servers for it to visit. `gate` is shut at the start of each test."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from ..services import until

gate = threading.Event()


@contextmanager
def listening(app, port):
    timeouts = {"timeout_graceful_shutdown": 1, "timeout_keep_alive": 600}
    config = uvicorn.Config(app, "127.0.0.1", port, log_config=None, **timeouts)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        until(lambda: server.started)
        yield f"http://127.0.0.1:{port}/"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing = pytest.fail if os.environ.get("TREADLE_REQUIRE_SERVICES") else pytest.skip
        missing("chromium is not on PATH: install it with your system's package manager")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    gate.clear()
    errors = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    gate.set()
    assert errors == []


def start(page, url, workflow, run_id, **fields):
    body = {"input": fields, "run_id": run_id}
    assert page.request.post(f"{url}workflows/{workflow}/runs", data=body).status == 202


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def box(scope, label):
    return scope.get_by_label(label, exact=True)


def expect_status(page, status):
    expect(page.locator("main .head").get_by_role("status")).to_have_text(status)
