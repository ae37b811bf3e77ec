"""`trt-builder ui`, in headless Chromium."""

import sys

import browser
import psutil
import pytest
from loopback import Client, free_port, running
from machine import BACKEND, files_in

MARKUP = "<img src=x onerror=window.injected=1>"


def text(page, name):
    return page.locator(f"#trt_{name}").first.inner_text().strip()


def test_the_page_alone(chromium, folders, own_store, tmp_path):
    pytest.importorskip("gradio", reason="GRADIO IS ABSENT, so the page was not tested.")
    client = Client(free_port())
    command = [sys.executable, "-m", "trt_builder", "ui", "--port", str(client.port)]
    with (
        running(command, tmp_path / "log", lambda: client.answers("/config")) as server,
        browser.opened(chromium, client.url) as page,
    ):
        listening = [each for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        browser.wait_for_text(page, "engines", "No engines yet")
        browser.build(page, checkpoint=MARKUP)
        browser.wait_for_text(page, "message", f"There is nothing at '{MARKUP}'")
        assert page.evaluate("window.injected") is None

        browser.build(page, checkpoint="~models/x")
        browser.wait_for_text(page, "message", "There is nothing at '~models/x'")

        for _ in range(2):
            page.locator("#trt_batch :is(input, textarea)").fill("9")
            page.get_by_text("512 to 1024, up to 4 images").click()
            page.wait_for_function("document.querySelector('#trt_batch :is(input, textarea)').value == '1-4'")
        browser.build(page, checkpoint=f'"{folders / "sd" / "model_index.json"}"')
        page.locator("#trt_cancel").click()  # The checkpoint is still being read.
        browser.wait_for_text(page, "message", "Cancelled")

        for side in range(256, 312, 8):
            browser.build(page, width=str(side), height="256", batch="1")
            browser.wait_for_text(page, "jobs", f"unet-{side}x256")
        assert "%" in text(page, "jobs").splitlines()[2] and "768x768" not in text(page, "jobs")
        page.locator("#trt_cancel").click()
        browser.wait_for_text(page, "jobs", "was cancelled")
        page.locator("#trt_clear").click()
        page.locator("#trt_jobs p", has_text="Building").first.wait_for(state="detached")
        assert not files_in(own_store)

        browser.build(page, width="64", height="64\N{EN DASH}96", batch="1")
        browser.wait_for_text(page, "engines", "64 x 64-96 px")
        browser.wait_for_text(page, "jobs", "is ready")
        assert not text(page, "message")
        next(own_store.home.glob("plans/*.plan")).write_bytes(b"short")
        browser.wait_for_text(page, "engines", "is damaged")
        page.once("dialog", lambda question: question.dismiss())
        browser.press(page, "delete", "unet-64x64")
        page.locator("#trt_check").click()
        browser.wait_for_text(page, "findings", f"plans on {BACKEND}")
        assert "in order" in text(page, "findings").splitlines()[0] and own_store.names()
        browser.screenshot(page, "page")
        browser.press(page, "rebuild", "unet-64x64")
        page.locator("#trt_jobs progress").wait_for()
        browser.delete(page, "unet-64x64")
        browser.wait_for_text(page, "engines", "No engines yet")
        assert "is ready" not in text(page, "jobs")
    assert not files_in(own_store)
