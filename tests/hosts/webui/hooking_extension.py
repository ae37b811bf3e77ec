"""An extension for the tests. Words in the prompt make it patch the UNet in the ways that real extensions do."""

import functools

from modules import scripts, shared


class Hooks(scripts.Script):
    undo = ()

    def title(self):
        return "hooks"

    def show(self, is_img2img):
        return scripts.AlwaysVisible

    def process(self, p):
        if "controlled" in p.prompt:
            self._like_controlnet(shared.sd_model.model.diffusion_model)
        if "freed" in p.prompt:
            self._like_free_u()

    def postprocess(self, p, processed):
        for owner, name, before in self.undo:
            setattr(owner, name, before)
        self.undo = ()

    def _like_controlnet(self, unet):
        original, steps = unet.forward, []

        def forward(x, timesteps=None, context=None, **rest):
            steps.append(None)
            return original(x + 0.3 * len(steps), timesteps, context, **rest)

        self._replace(unet, "forward", forward)

    def _like_free_u(self):
        from modules.sd_hijack_unet import th

        def cat(tensors, *args, original, **kwargs):
            return original([tensors[0] * (1.2 + shared.state.sampling_step), tensors[1]], *args, **kwargs)

        self._replace(th, "cat", functools.partial(cat, original=th.cat))

    def _replace(self, owner, name, value):
        self.undo = [*self.undo, (owner, name, getattr(owner, name))]
        setattr(owner, name, value)
