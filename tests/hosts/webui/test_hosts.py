"""WebUI, Forge and Forge Neo, each started whole at its own versions, and worked through its page and its HTTP API."""

import base64
import io
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import browser
import numpy
import pytest
from machine import wait_until
from PIL import Image
from webui_server import copy_files, install, python_of, serve, write_models

from trt_builder.hosts.webui.installs import VARIABLES, find_install

LORA = {"prompt": "a cat <lora:seeded:0.8>"}
ON_ENGINE = r"[a-z0-9]+-\d+x\d+-onnxruntime-\w+ \(\d+ calls\)"


@pytest.fixture(scope="module", params=VARIABLES)
def root(request):
    name, variable = request.param.upper(), VARIABLES[request.param]
    return find_install(request.param) or pytest.skip(f"{name} IS ABSENT, so its tests did not run. Set {variable}.")


@pytest.fixture(scope="module")
def data(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data ü")
    write_models(root, folder)
    return folder


@pytest.fixture(scope="module")
def without_extension(root, data):
    with serve(root, data) as host:
        return host.generate()[0], host.generate(**LORA)[0]


@pytest.fixture(scope="module")
def installed(root, data, without_extension):
    """The host's packages before the install, and its command."""
    before = packages(root)
    (data / "extensions/hooks/scripts").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("hooking_extension.py"), data / "extensions/hooks/scripts")
    return before, install(root, data)


@pytest.fixture(scope="module")
def host(root, data, installed, chromium):
    """With a ranged engine, built from the tab."""
    with serve(root, data) as host:
        with tab(host, chromium) as page:
            browser.wait_for_text(page, "jobs", "Engines are off")
            browser.build(page, width="64-128", height="64-128", batch="1-2")
            page.locator("#trt_jobs progress").wait_for()
            browser.screenshot(page, f"{root.name}-building")
            browser.wait_for_text(page, "engines", "64-128 x 64-128 px")
        yield host


def packages(root):
    return set(subprocess.check_output([python_of(root), "-m", "pip", "freeze", "--all"], text=True).split())


def tab(host, chromium):
    return browser.opened(chromium, host.url, first=lambda page: page.locator("#tabs").get_by_text("TensorRT").first)


def png(shape, seed=0):
    file = io.BytesIO()
    Image.fromarray(numpy.random.default_rng(seed).integers(0, 256, shape, numpy.uint8)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def distance(ours, theirs):
    """In levels of 255."""
    return numpy.abs(ours - theirs).mean()


def what_ran(info, key="TensorRT"):
    return re.search(f', {key}: ("[^"]*"|[^,]*)', info)[1].strip('"')


def compared(host, task="txt2img", **request):
    """Ours and its info text, once it is known to equal the host's own. Engines that are ordered are waited for."""
    host.set(trt_builder_enabled=False)
    expected, info = host.generate(task, **request)
    assert "TensorRT" not in info
    host.set(trt_builder_enabled=True)

    def attempt():
        actual, info = host.generate(task, **request)
        assert distance(actual, expected) < 0.05
        return "being built" not in host.said() and (actual, info)

    return wait_until(attempt, 300, pause=5)


def test_the_install_changes_no_package_and_repeats_idly(root, installed):
    before, command = installed
    assert before <= packages(root)
    assert "nothing to install" in subprocess.check_output(command, text=True)


def test_images_equal_those_without_the_extension_and_a_lora_needs_no_build(host, without_extension):
    plain, with_lora = without_extension
    assert distance(plain, with_lora) > 3
    host.set(trt_builder_enabled=True)
    for request, expected in (({}, plain), (LORA, with_lora), ({}, plain)):
        actual, info = host.generate(**request)
        assert distance(actual, expected) < 0.05
        assert re.fullmatch(ON_ENGINE, what_ran(info)), info
    assert len(list(host.data.glob("models/tensorrt/engines/*"))) == 1


REQUESTS = {
    "a batch, twice": {"batch_size": 2, "n_iter": 2, "width": 72, "height": 88},
    "a long prompt": {"prompt": "a cat, 1 2 3 4 5 6 7 8 9 " * 12},
    "prompts that change": {"prompt": "a [cat:dog:2] AND a hat", "sampler_name": "DPM2"},
    "DDIM at CFG 1": {"sampler_name": "DDIM", "cfg_scale": 1, "steps": 4},
    "img2img": {"task": "img2img", "init_images": [png((64, 64, 3))]},
    "inpainting": {"task": "img2img", "init_images": [png((64, 64, 3))], "mask": png((4, 4))},
    "a refiner": {"refiner_checkpoint": "other.safetensors", "refiner_switch_at": 0.5, "steps": 4, **LORA},
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_runs_on_the_engine(host, name):
    ran = what_ran(compared(host, **REQUESTS[name])[1])
    assert re.match(ON_ENGINE, ran) and "PyTorch" not in ran and "Python" not in ran


def test_each_pass_of_a_hires_fix_gets_its_engine(host):
    hires = {"enable_hr": True, "hr_scale": 3, "denoising_strength": 0.6, "hr_upscaler": "None"}
    info = compared(host, **hires, **({"hr_additional_modules": []} if host.is_forge else {}))[1]
    assert what_ran(info).startswith("sd1-64x64-") and what_ran(info, "Hires TensorRT").startswith("sd1-192x192-")


def test_an_inpainting_checkpoint(host):
    request = REQUESTS["inpainting"] | {"override_settings": {"sd_model_checkpoint": "inpainting.safetensors"}}
    info = compared(host, **request)[1]
    assert "Model: inpainting" in info and re.fullmatch(ON_ENGINE, what_ran(info))


def test_a_refiner_of_sdxls_layout(host):
    if host.is_forge:
        pytest.skip("Forge has one class for all UNets.")
    ran = what_ran(compared(host, refiner_checkpoint="xl.safetensors", refiner_switch_at=0.5, steps=4)[1])
    assert re.fullmatch(f"{ON_ENGINE}; {ON_ENGINE}", ran) and len(set(re.findall(r"-(\w+) \(", ran))) == 2


def script(name, *arguments):
    return {"alwayson_scripts": {name: {"args": arguments}}}


DEEP_SHRINK = script("Kohya HRFix Integrated", True, 1, 2.0, 0.0, 0.6, True, "bicubic", "bicubic")
# For each: the hosts that have it, the request, whether engines still run, and the notice.
FEATURES = {
    "token merging": ("webui forge neo", {"override_settings": {"token_merging_ratio": 0.6}}, True, "Python ran"),
    "tiling": ("webui", {"tiling": True}, True, "settings differ"),
    "a hypernetwork": ("webui", {"prompt": "a cat<hypernet:seeded:1>"}, False, "hypernetwork"),
    "unmerged LoRAs": ("webui", LORA | {"override_settings": {"lora_functional": True}}, False, "old method"),
    "a hook like ControlNet's": ("webui", {"prompt": "a cat # controlled"}, True, "replaced the UNet's forward"),
    "a hook like FreeU's": ("webui", {"prompt": "a cat # freed"}, True, "replaced the UNet's cat"),
    "Deep Shrink": ("forge", DEEP_SHRINK, True, "patches"),
    "PAG": ("forge", script("PerturbedAttentionGuidance Integrated", True, 10, 0, 0, 1), True, "patches_replace|attn1"),
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_is_honoured_and_named(host, without_extension, name):
    hosts, request, on_engine, notice = FEATURES[name]
    if host.kind not in hosts:
        pytest.skip("This host lacks it.")
    actual, info = compared(host, **request)
    assert distance(actual, without_extension[0]) > 0.5
    assert re.search(notice, host.said()) and bool(re.match(ON_ENGINE, what_ran(info))) == on_engine, info
    actual, info = host.generate()
    assert distance(actual, without_extension[0]) < 0.05 and re.fullmatch(ON_ENGINE, what_ran(info))


def test_forges_controlnet_feeds_the_graph(host, without_extension):
    if not host.is_forge:
        pytest.skip("This host lacks it.")
    model = host.ask("/controlnet/model_list")["model_list"][-1]
    unit = {"enabled": True, "image": png((64, 64, 3)), "module": "None", "model": model, "guidance_end": 0.6}
    actual, info = compared(host, **script("ControlNet", unit))
    assert distance(actual[:1], without_extension[0]) > 0.5 and re.fullmatch(ON_ENGINE, what_ran(info))


@contextmanager
def stored_as(host, dtype):
    def store_as(dtype):
        host.set(forge_unet_storage_dtype=dtype)
        for name in ("other", "small"):  # The API applies that setting only with a change of checkpoint.
            host.set(sd_model_checkpoint=f"{name}.safetensors")

    store_as(dtype)
    try:
        yield
    finally:
        store_as("Automatic")


def test_neos_online_loras_are_honoured_on_the_engine(host, without_extension):
    if host.kind != "neo":
        pytest.skip("This host lacks it.")
    with stored_as(host, "Automatic (fp16 LoRA)"):
        for request, expected in zip(({}, LORA, {}), (*without_extension, without_extension[0]), strict=True):
            actual, info = compared(host, **request)
            assert distance(actual, expected) < 0.5 and re.match(ON_ENGINE, what_ran(info)), info


def test_forges_online_loras(host, without_extension):
    """Forge has them only for weights of 8 bits or fewer."""
    if not host.is_forge:
        pytest.skip("This host lacks it.")
    with stored_as(host, "float8-e4m3fn (fp16 LoRA)"):
        actual, info = compared(host, **LORA)
    assert distance(actual, without_extension[1]) < distance(actual, without_extension[0])
    assert what_ran(info) == "PyTorch" and "This model keeps its weights in float8" in host.said()


def test_without_an_engine_the_setting_decides(host):
    host.set(trt_builder_enabled=True, trt_builder_when_no_engine_fits="stop with an error")
    try:
        with pytest.raises(AssertionError, match="with the TensorRT tab"):
            host.generate(width=320)
    finally:
        host.set(trt_builder_when_no_engine_fits="build in background")
    assert re.fullmatch(ON_ENGINE, what_ran(host.generate()[1]))


def test_medvram(root, host, without_extension, tmp_path):
    if host.is_forge:
        pytest.skip("This host lacks it.")
    for name in ("models", "extensions"):
        (tmp_path / name).symlink_to(host.data / name)
    with serve(root, tmp_path, "--medvram") as second:
        second.set(trt_builder_enabled=True)
        actual, info = second.generate(**LORA)
    assert distance(actual, without_extension[1]) < 0.05 and re.fullmatch(ON_ENGINE, what_ran(info))


def test_the_tab_cancels_checks_and_deletes(root, host, chromium):
    with tab(host, chromium) as page:
        browser.build(page, width="100")
        browser.wait_for_text(page, "message", "Use 96 or 104")
        browser.build(page, width="256", height="256")
        browser.wait_for_text(page, "jobs", "Building")
        page.locator("#trt_cancel").click()
        browser.wait_for_text(page, "jobs", "was cancelled")
        page.locator("#trt_check").click()
        browser.wait_for_text(page, "findings", "plans on onnxruntime")
        browser.screenshot(page, f"{root.name}-tab")
        (manifest,) = host.data.glob("models/tensorrt/engines/sd1-192x192*/manifest.json")
        manifest.write_text("{")
        browser.wait_for_text(page, "engines", "manifest is damaged")
        browser.press(page, "rebuild", "sd1-192x192")
        browser.wait_for_text(page, "engines", "192 x 192 px")
        browser.delete(page, "sd1-192x192")
    assert not list(host.data.glob("models/tensorrt/engines/sd1-[12][59]*"))


def test_plans_for_tensorrt_build_from_this_pytorchs_graphs(root, host):
    """Of the full-size model in float16, with the TensorRT that install.py chose. They cannot be run here."""
    pack = host.data / "extensions/TRT-Builder"
    command = [python_of(root), Path(__file__).with_name("full_size_plans.py"), pack, root]
    assert int(subprocess.check_output(command, text=True).split()[-1]) == 11


def test_neos_flux_gets_its_engine_from_an_image_and_keeps_it_under_loras(tmp_path, chromium):
    root = find_install("neo") or pytest.skip("NEO IS ABSENT, so its tests did not run. Set FORGE_NEO_PATH.")
    script = Path(__file__).with_name("small_flux.py")
    subprocess.run([python_of(root), script, root, tmp_path / "models"], check=True)
    shutil.copy(
        tmp_path / "models/Stable-diffusion/small.safetensors", tmp_path / "models/Stable-diffusion/other.safetensors"
    )
    (tmp_path / "extensions/small/scripts").mkdir(parents=True)
    shutil.copy(script, tmp_path / "extensions/small/scripts")
    copy_files(tmp_path)
    with serve(root, tmp_path) as host:
        images = [compared(host), compared(host, **LORA)]
        with stored_as(host, "float8-e4m3fn (fp16 LoRA)"):
            images += [compared(host), compared(host, **LORA)]
        assert distance(images[0][0], images[1][0]) > 1 < distance(images[2][0], images[3][0])
        assert all(re.fullmatch(ON_ENGINE, what_ran(info)) for _, info in images), images
        assert len(list(tmp_path.glob("models/tensorrt/engines/*"))) == 2
        with tab(host, chromium) as page:
            browser.build(page, width="64", height="64")
            browser.wait_for_text(page, "message", "is built from an image")


def test_forge_classic_is_told_that_it_is_not_supported(tmp_path):
    named = os.environ.get("FORGE_CLASSIC_PATH") or pytest.skip("CLASSIC IS ABSENT. Set FORGE_CLASSIC_PATH.")
    copy_files(tmp_path)
    with serve(Path(named), tmp_path) as host:
        tab_and_log = str(host.ask("/config")["components"]), (tmp_path / "server.log").read_text()
    assert all("Forge Classic and reForge are not supported" in text for text in tab_and_log)
    assert "Error loading script" not in tab_and_log[1]
