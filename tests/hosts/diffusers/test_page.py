"""`trt-builder ui`, in headless Chromium."""

import re
import shutil
import sys

import browser
import psutil
import pytest
from loopback import Client, free_port, running
from machine import BACKEND, files_in

from trt_builder.core.errors import BadCheckpoint
from trt_builder.ui.actions import Actions, is_an_error

MARKUP = "<img src=x onerror=window.injected=1>"
COLOUR = "element => getComputedStyle(element).color"
OVERFLOW = "cells => cells.some(x => x.getBoundingClientRect().right > innerWidth || x.scrollWidth > x.clientWidth)"


def text(page, name):
    return page.locator(f"#trt_{name}").first.inner_text().strip()


def test_a_message_with_a_flag_says_where_that_is_set(own_store):
    def target(checkpoint):
        raise BadCheckpoint("Pass --config with a diffusers folder.")

    answer = Actions(own_store, None, target, str, "diffusers", None).build("a.safetensors", "64", "64", "1", "auto")
    assert is_an_error(answer) and "To set --config, end `trt-builder ui` and start it again." in answer


def test_the_page_alone(chromium, folders, own_store, tmp_path):
    pytest.importorskip("gradio", reason="GRADIO IS ABSENT, so the page was not tested.")
    from playwright.sync_api import expect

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
        for is_dark in (True, False):
            page.evaluate("on => document.body.classList.toggle('dark', on)", is_dark)
            red, green, blue = map(int, re.findall(r"\d+", page.locator("p.trt-failed").evaluate(COLOUR)))
            assert red > 2 * max(green, blue)
        browser.build(page, width="500-512-1024")
        browser.wait_for_text(page, "message", "The smallest width 500 is not a multiple of 8")

        for _ in range(2):
            page.locator("#trt_batch :is(input, textarea)").fill("9")
            page.get_by_text("512 to 1024, up to 4 images").click()
            page.wait_for_function("document.querySelector('#trt_batch :is(input, textarea)').value == '1-4'")
        browser.build(page, checkpoint=f'"{folders / "sd" / "model_index.json"}"')
        page.locator("#trt_cancel").click()  # The checkpoint is still being read.
        browser.wait_for_text(page, "message", "Cancelled")

        own_store.home.mkdir(exist_ok=True)
        shutil.rmtree(in_the_way := own_store.home / "work", ignore_errors=True)
        in_the_way.touch()
        browser.build(page, width="64", height="64\N{EN DASH}96", batch="1")
        browser.wait_for_text(page, "jobs", "cannot be written")
        in_the_way.unlink()

        for side in (sides := range(256, 312, 8)):
            with page.expect_response(lambda answer: f'"{side}"' in (answer.request.post_data or "")):  # noqa: B023
                browser.build(page, width=str(side), height="256", batch="1")
        for side in sides:
            browser.wait_for_text(page, "jobs", f"unet-{side}x256")
        assert "%" in text(page, "jobs").splitlines()[2] and "768x768" not in text(page, "jobs")
        page.locator("#trt_cancel").click()
        browser.wait_for_text(page, "jobs", "was cancelled")
        assert "cannot be written" in text(page, "jobs") and not files_in(own_store)
        page.locator("#trt_retry").click()
        page.locator("#trt_jobs progress").wait_for()
        page.locator("#trt_clear").click()
        page.locator("#trt_jobs p", has_text="was cancelled").first.wait_for(state="detached")
        browser.wait_for_text(page, "engines", "64 x 64-96 px")
        browser.wait_for_text(page, "jobs", "is ready")
        assert not text(page, "message")
        next(own_store.home.glob("plans/*.plan")).write_bytes(b"short")
        browser.wait_for_text(page, "engines", "is damaged")
        page.once("dialog", lambda question: question.dismiss())
        browser.press(page, "delete", "64 x 64-96 px")
        (other := own_store.home / "engines" / "torn").mkdir()
        (other / "manifest.json").write_text("{")
        browser.wait_for_text(page, "engines", "torn")
        assert page.locator("#trt_engine input").input_value().startswith("unet-64x64")
        shutil.rmtree(other)
        page.locator("#trt_check").click()
        browser.wait_for_text(page, "findings", f"plans on {BACKEND}")
        assert "in order" in text(page, "findings").splitlines()[0] and own_store.names()
        browser.screenshot(page, "page")
        page.set_viewport_size({"width": 390, "height": 800})
        browser.press(page, "rebuild", "unet-64x64")
        browser.wait_for_text(page, "answer", "is ordered")
        expect(page.locator("#trt_answer p")).to_be_in_viewport()
        assert not page.locator(".trt-text td").evaluate_all(OVERFLOW)
        browser.screenshot(page, "narrow_page")
        page.locator("#trt_jobs progress").wait_for()
        browser.delete(page, "unet-64x64")
        browser.wait_for_text(page, "engines", "No engines yet")
        assert "is ready" not in text(page, "jobs")
        page.locator("#trt_answer p").wait_for(state="detached")
    assert not files_in(own_store)
