"""Headless Chromium, and the Gradio page as a user works it."""

import os
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def opened(chromium, url, first=None):
    """`first` finds something to click once the page is there."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-gpu", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(reduced_motion="reduce")
        page.set_viewport_size({"width": 1500, "height": 860})
        page.set_default_timeout(240_000)
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.goto(url)
        if first:
            first(page).click()
        yield page


def screenshot(page, name):
    if folder := os.environ.get("TEST_SCREENSHOTS"):
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(folder, f"{name}.png"), style=".p-toast { display: none }")


def wait_for_text(page, name, text):
    from playwright.sync_api import expect

    expect(page.locator(f"#trt_{name}").first).to_contain_text(text, timeout=150_000)


def build(page, **fields):
    for name, value in fields.items():
        page.locator(f"#trt_{name} :is(input, textarea)").fill(value)
    page.locator("#trt_build").click()


def press(page, button, engine):
    page.locator("#trt_engine input").click()
    page.locator("#trt_engine li").filter(has_text=engine).click()
    page.locator(f"#trt_{button}").click()


def delete(page, engine):
    page.once("dialog", lambda question: question.accept())
    press(page, "delete", engine)
    wait_for_text(page, "answer", "Deleted")
