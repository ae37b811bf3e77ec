import argparse
import json
import subprocess
import sys

import pytest
from machine import BACKEND, LATENT_TOLERANCE, ON_GPU

from trt_builder.bench import options as bench_options


def trt_builder(*arguments):
    return subprocess.run([sys.executable, "-m", "trt_builder", *arguments], capture_output=True, text=True)


def test_demo(own_store):
    done = trt_builder("demo", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["backend"] == BACKEND and result["plans"] > 0 and result["plan_runs"] > 0
    assert result["relative_error"] < LATENT_TOLERANCE
    assert ON_GPU or "No NVIDIA GPU" in result["note"]
    assert not own_store.home.exists()


def test_bench(comfyui_root):
    done = trt_builder("bench", "--arch=small", "--steps=2", "--rounds=1", "--also", "ours_whole_blocks", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    ways = result["ways"]
    assert ways.keys() == {"stock", "eager_graph", "ours", "ours_whole_blocks"}
    assert all(row["latent_error"] < LATENT_TOLERANCE for row in ways.values())
    assert ways["ours"]["plan_runs"] > ways["ours_whole_blocks"]["plan_runs"] > 0
    assert result["speedup_vs_stock"] == pytest.approx(ways["stock"]["image_ms"] / ways["ours"]["image_ms"], abs=0.01)
    assert result["engine_ready_s"] > 0 and result["first_step_s"] > 0 and result["further_size_s"] > 0


@pytest.mark.thorough
def test_bench_of_a_day(comfyui_root):
    small = "--arch=zimage", "--blocks=2", "--width=64", "--height=64", "--steps=2", "--tokens=8"
    days = json.loads(trt_builder("bench", *small, "--lora=4", "--day=6", "--json").stdout)["day"]
    empty, full = (days[f"{store} store, resident"]["ours"] for store in ("empty", "full"))
    assert empty["images_on_engines"] < full["images_on_engines"] == len(full["images_ms"]) == 6
    assert full["latent_error"] < 0.03


@pytest.mark.thorough
def test_bench_of_the_whole_wait(comfyui_root):
    small = "--arch=zimage", "--blocks=2", "--width=64", "--height=64", "--steps=2", "--tokens=8", "--rounds=2"
    done = trt_builder("bench", *small, "--whole-wait", "--json")
    assert done.returncode == 0, done.stderr
    wait = json.loads(done.stdout)["whole_wait"]
    ours = wait["ways"]["ours"]
    assert wait["reports"]["decoding"].startswith("Engine ")
    assert 0 < ours["latent_error"] < 0.03
    assert ours["image_ms"] == pytest.approx(sum(ours[f"{x}ing_ms"] for x in ("encod", "sampl", "decod")), rel=0.1)


@pytest.mark.parametrize(
    ("given", "left_out"),
    [("--file=int8", {"ours_fp8", "ours_int8"}), ("--no-triton", {"compile_node", "compile_graph"})],
)
def test_bench_takes_the_ways_that_suit_its_options(given, left_out):
    bench_options.add_arguments(parser := argparse.ArgumentParser())
    ways = bench_options.from_arguments(parser.parse_args(["--arch=zimage", given])).ways
    assert set(bench_options.OPTIONAL) - set(ways) == left_out


def test_bench_of_the_store(comfyui_root):
    done = trt_builder("bench", "--engines=3", "--rounds=1", "--json")
    assert done.returncode == 0, done.stderr
    assert all(figure > 0 for figure in json.loads(done.stdout).values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("remove", "../.."), "no engine named '../..'"),
        (("bench", "--arch=sd15", "--width=500"), "Use 496 or 504"),
        (("bench", "--arch=zimage", "--day"), "and --lora"),
        (("bench", "--arch=sd15", "--whole-wait"), "or use --pixels"),
    ],
)
def test_a_failure_is_one_line(own_store, arguments, message):
    done = trt_builder(*arguments)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


def test_an_empty_store_lists_as_empty(own_store):
    assert "No engines" in trt_builder("list").stdout
