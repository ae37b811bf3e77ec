"""ControlNets, T2I-Adapters and Control-LoRAs."""

import pytest
import torch
from machine import LATENT_TOLERANCE, assert_ran_on_plans
from workflow import CPU, assert_honoured, build, load_checkpoint, loader, prompt, report, sample, write_small

from trt_builder.bench.fixtures import comfyui_unets
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.seeded import seed_weights, seeded_tensor

SMALL = comfyui_unets.CONFIGS["small"]


def controlnet(seed=4):
    import comfy.controlnet

    return comfy.controlnet.load_controlnet_state_dict(comfyui_unets.controlnet_weights(SMALL, CPU, seed))


def applied(*uses):
    """Each use is (ControlNet, strength, end). Gives the two prompts, as Apply ControlNet does."""
    last = None
    for seed, (control, strength, end) in enumerate(uses):
        hint = seeded_tensor((1, 3, 64, 64), torch.float32, CPU, seed)
        last = control.copy().set_cond_hint(hint, strength, (0.0, end)).set_previous_controlnet(last)
    return prompt(1, control=last), prompt(2, control=last)


def controlled(fast, model, prompts):
    assert_honoured(fast, sample(fast, *prompts, steps=4), sample(model, *prompts, steps=4), sample(model, steps=4))
    return report(fast).controlnets


def test_two_controlnets_of_which_one_ends_halfway(model, shared_store):
    fast, engines, first = loader(model), shared_store.engines(), controlnet(4)
    theirs = first.control_model
    reports = controlled(fast, model, applied((first, 0.7, 1.0), (controlnet(5), 1.0, 0.5)))
    assert report(fast).replays == 4 and [each.replays for each in reports] == [2, 4]
    for each in reports:
        assert_ran_on_plans(each)
    assert shared_store.engines() == engines and str(report(fast)).count("ControlNet: Engine") == 2
    assert first.control_model is theirs and all(weight.is_contiguous() for weight in theirs.parameters())


def test_one_controlnet_applied_twice_under_a_patch(model):
    control, patched = controlnet(), model.clone()
    patched.set_model_output_block_patch(lambda h, skip, options: (h, skip * 0.9))
    fast = loader(patched)
    (only,) = controlled(fast, patched, applied((control, 1.0, 1.0), (control, -0.5, 1.0)))
    assert only.replays == 8


def test_a_union_model_runs_its_blocks_on_plans(model):
    import comfy.controlnet

    network = comfyui_unets.empty_controlnet(SMALL | {"union_controlnet_num_control_type": 6})
    network = seed_weights(network, CPU).to(model.model_dtype())
    network.dtype = model.model_dtype()
    union = comfy.controlnet.ControlNet(network, load_device=model.load_device)
    union.set_extra_arg("control_type", [2])
    (only,) = controlled(loader(model), model, applied((union, 1.0, 1.0)))
    assert_ran_on_plans(only)
    assert not only.replays and Code.UNION_CONTROLNET in only.codes


def test_a_t2i_adapter(tmp_path):
    import comfy.controlnet
    from comfy.t2i_adapter.adapter import Adapter

    two_blocks_a_level = {
        "num_res_blocks": 2,
        "transformer_depth": [1, 1, 0, 0],
        "transformer_depth_output": [1, 1, 1, 0, 0, 0],
    }
    model = load_checkpoint(write_small(tmp_path / "deeper.safetensors", **two_blocks_a_level))
    build(model)
    network = seed_weights(Adapter([320, 320], nums_rb=1, cin=192, ksize=1, sk=True, use_conv=False, xl=False), CPU)
    adapter = comfy.controlnet.T2IAdapter(network, network.input_channels, 8, "nearest-exact")
    fast = loader(model)
    (only,) = controlled(fast, model, applied((adapter, 1.0, 0.5)))
    assert report(fast).replays == 4 and Code.OTHER_CONTROLNET in only.codes


def test_a_control_lora_reads_the_unets_weights_as_we_laid_them_out(model):
    import comfy.controlnet

    weights = {"lora_controlnet": torch.zeros(0)}
    for name, weight in comfyui_unets.controlnet_weights(SMALL, CPU, 4).items():
        if name.startswith(("input_hint_block", "zero_convs", "middle_block_out")):
            weights[name] = weight
        elif name.endswith("in_layers.2.weight"):
            weights[name.replace("weight", "up")] = seeded_tensor((len(weight), 4, 1, 1), weight.dtype, CPU) * 0.3
            weights[name.replace("weight", "down")] = weight[:4]
    fast, prompts = loader(model), applied((comfy.controlnet.load_controlnet_state_dict(weights), 1.0, 1.0))
    sample(fast)
    after_an_image = sample(fast, *prompts, steps=4)
    controlled(fast, model, prompts)
    assert relative_error(after_an_image, sample(model, *prompts, steps=4)) < LATENT_TOLERANCE


def test_a_controlnet_for_another_model_gets_the_hosts_error(model):
    import comfy.controlnet

    wrong = comfyui_unets.controlnet_weights(SMALL | {"context_dim": 1024}, CPU, 4)
    fast = loader(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        sample(fast, *applied((comfy.controlnet.load_controlnet_state_dict(wrong), 1.0, 1.0)))
    sample(fast)
    assert_ran_on_plans(report(fast))
