"""Where the switch puts its loaders, and what it takes for on."""

import copy
import random
from types import SimpleNamespace

import pytest

from trt_builder.core.errors import TRTBuilderError
from trt_builder.core.settings import flag, number
from trt_builder.hosts.comfyui.switch.prompts import INSERTED, SOURCE, with_loaders, without_loaders

OUTPUTS = {
    "Checkpoint": ("MODEL", "CLIP", "VAE"),
    "Lora": ("MODEL", "CLIP"),
    "Either": ("*",),
    "Scheduler": ("SIGMAS",),
    "Guider": ("GUIDER",),
    "AllInOne": ("MODEL", "LATENT", "VAE"),
    "Pipe": ("BASIC_PIPE", ["euler", "heun"]),
    "Decode": ("IMAGE",),
    "Train": ("LORA_MODEL", "LOSS_MAP", "INT"),
    "Save": (),
}
DECLARED = {"required": {"model": ("MODEL", {})}, "optional": {"vae": ("VAE",)}}
CLASSES = {name: SimpleNamespace(RETURN_TYPES=x, INPUT_TYPES=lambda: DECLARED) for name, x in OUTPUTS.items()}
MODEL, VAE = ["1", 0], ["1", 2]


def prompt(*nodes):
    every = [("Checkpoint", {}), *nodes]
    return {str(at): {"class_type": kind, "inputs": inputs} for at, (kind, inputs) in enumerate(every, 1)}


def loaded(given, left_out=()):
    """Each input that has got a loader, with that loader's source."""
    result = with_loaders(given, CLASSES, left_out)
    ours = {name: node["inputs"][SOURCE] for name, node in result.items() if name not in given}
    links = ((name, key, x) for name in given for key, x in result[name]["inputs"].items() if isinstance(x, list))
    return {(name, key): ours[x[0]] for name, key, x in links if x[0] in ours}


def test_a_model_gets_its_loader_after_all_patches_and_a_vae_before_each_use():
    given = prompt(("Lora", {"model": MODEL}), ("Guider", {"model": ["2", 0]}), ("Decode", {"vae": VAE, "tiles": 2}))
    assert loaded(given) == {("3", "model"): ["2", 0], ("4", "vae"): VAE}


@pytest.mark.parametrize("kind", [*OUTPUTS][1:])
def test_only_nodes_that_may_run_a_model_get_one(kind):
    assert bool(loaded(prompt((kind, {"model": MODEL})))) == (kind in ("Guider", "AllInOne", "Pipe", "Decode"))


def test_two_samplers_of_one_model_share_a_loader():
    given = prompt(*[("Guider", {"model": MODEL})] * 2)
    assert len(with_loaders(given, CLASSES)) == len(given) + 1 and len(loaded(given)) == 2


def test_what_comes_out_of_a_node_for_any_type_goes_by_the_input_that_takes_it():
    given = prompt(("Either", {"a": MODEL}), ("Guider", {"model": ["2", 0], "cfg": ["2", 0]}))
    assert loaded(given) == {("3", "model"): ["2", 0]}


def test_a_source_that_is_left_out_stays_so_through_patches_and_takes_nothing_else_along():
    patched = ("Lora", {"model": MODEL}), ("Either", {"a": ["2", 0]}), ("Guider", {"model": ["3", 0]})
    given = prompt(*patched, ("Checkpoint", {}), ("Guider", {"model": ["5", 0]}), ("Decode", {"vae": VAE}))
    assert loaded(given, {tuple(MODEL)}) == {("6", "model"): ["5", 0], ("7", "vae"): VAE}


@pytest.mark.parametrize("link", [["9", 0], ["1", 7], ["1", -3], [1, 0], ["1"], "1", None, [["1"], 0]], ids=str)
def test_a_wrong_link_or_node_is_left_for_the_host_to_name(link):
    odd = {"a": None, "b": {"inputs": {"model": MODEL}}, "c": {"class_type": "Guider", "inputs": []}}
    given = prompt(("Guider", {"model": link}), ("Missing", {"model": MODEL})) | odd
    assert with_loaders(given, CLASSES) == given and without_loaders(given) is given


@pytest.mark.parametrize("seed", range(20))
def test_taking_the_loaders_out_gives_the_prompt_as_it_came(seed):
    chance = random.Random(seed)

    def link():
        return [str(chance.randint(1, 13)), chance.randrange(3)]

    given = prompt(*((chance.choice([*OUTPUTS]), {"model": link(), "vae": link()}) for _ in range(12)))
    given |= {"last": {"class_type": "Guider", "inputs": {"model": MODEL}}}
    before, result = copy.deepcopy(given), with_loaders(given, CLASSES, {("2", 0)})
    assert given == before == without_loaders(result)
    assert {node["class_type"] for name, node in result.items() if name not in given} <= set(INSERTED.values())
    assert len(result) > len(given)


@pytest.mark.parametrize(("text", "expected"), [("1", True), (' "True"\r', True), ("off", False), (" ", None)])
def test_a_flag_as_people_type_it(monkeypatch, text, expected):
    monkeypatch.setenv("A_FLAG", text)
    assert flag("A_FLAG") is expected


def test_a_number_may_keep_its_quotes_too(monkeypatch):
    monkeypatch.setenv("A_NUMBER", ' "12"\r')
    assert number("A_NUMBER", 3) == 12


def test_a_flag_that_says_something_else_is_named(monkeypatch):
    monkeypatch.setenv("A_FLAG", "always")
    with pytest.raises(TRTBuilderError, match=r"A_FLAG is 'always'\. Set it to 1 or 0"):
        flag("A_FLAG")
