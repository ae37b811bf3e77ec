"""Eight workers on two kinds of card build, load and delete in one store. It prints what they did, as JSON lines.

They are forks that run the build process's own work, because eight starts of PyTorch would take a minute.
"""

import json
import multiprocessing
import random
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from engines import add_engine, probe

from trt_builder import Profile
from trt_builder.backends import onnxruntime
from trt_builder.backends.registry import TACTICS
from trt_builder.compiler.process import child
from trt_builder.compiler.process.request import BUILD
from trt_builder.core.errors import NoEngineFits
from trt_builder.runtime.engine import load_plan
from trt_builder.store import Store

WORKERS = 8
STORE = Store(Path(sys.argv[1]))
LINK = SimpleNamespace(progress=lambda stage, done: None)


def say(**what):
    sys.stdout.write(json.dumps(what) + "\n")
    sys.stdout.flush()


def build(card, profile):
    request = probe(STORE).request(profile)
    request = replace(request, spec=replace(request.spec, environment=replace(request.spec.environment, device=card)))
    with STORE.staging() as staging:
        child._work(BUILD, request, staging, LINK)
    return STORE.open(request.spec.name)


def load(engine):
    for choice in engine.choices:
        load_plan(choice.tactic, choice.plan, STORE.read, torch.device("cpu"))


def work(number, together):
    card, chance, real = f"card {number % 2}", random.Random(number), onnxruntime.build

    def counted(graph, ranges, *arguments):
        say(built=f"{card} {hash(graph)} {ranges}")
        time.sleep(0.3)  # The others come for the same plan meanwhile.
        return real(graph, ranges, *arguments)

    TACTICS["onnxruntime"] = replace(TACTICS["onnxruntime"], build=counted)
    together.wait(120)
    # Other prompt lengths make other engines with the same plans.
    kept = build(card, Profile.of(40, 40, prompt_tokens=(1, 77, 100 + number // 4)))
    for turn in range(3):
        passing = build(card, Profile.of(40, 40, prompt_tokens=(1, 77, 200 + 10 * number + turn)))
        load(passing)
        STORE.remove(passing.name)
        for _ in range(5):
            add_engine(STORE, chance.choice([64, 72, 80]), b"shared", chance.randbytes(9))
            try:
                STORE.remove(chance.choice([name for name in STORE.names() if name.startswith("sd1")] or ["none"]))
            except NoEngineFits:
                say(too_late=True)
            load(kept)
            assert not STORE.summaries()[1]
    say(kept=kept.name)


if __name__ == "__main__":
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(WORKERS)
    workers = [context.Process(target=work, args=(number, barrier)) for number in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
