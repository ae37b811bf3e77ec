"""Dynamic VRAM without a card. ComfyUI's patcher and cast code are the real ones.

Only comfy-aimdo's native allocator, which needs NVIDIA's driver, is replaced: by pages in RAM that follow its rules.
"""

import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from safetensors import safe_open

from trt_builder.core.overrides import replaced

PAGE = 64 << 10
# ComfyUI pages nothing to the CPU. To its checks, this is another device.
CARD = torch.device("cpu", 0)


class Card:
    """Its ranges, from the least important to the most."""

    def __init__(self):
        self.capacity, self._ranges = 1 << 40, []

    @property
    def ranges(self):
        return [each for reference in self._ranges if (each := reference())]

    def put_first(self, pages):
        self._ranges = [weakref.ref(each) for each in self.ranges if each is not pages] + [weakref.ref(pages)]

    def make_room(self, size):
        for pages in self.ranges:
            pages.free_memory(sum(each.loaded_size() for each in self.ranges) + size - self.capacity)


class Pages:
    """As `ModelVBAR`. What is evicted turns into NaNs."""

    def __init__(self, card, size):
        self._card, self.max_size, self._end, count = card, size, 0, size // PAGE + 1
        self.memory = torch.empty(count * PAGE, dtype=torch.uint8)
        self.mapped, self.pins, self._serials = np.zeros(count, bool), np.zeros(count, int), np.zeros(count, np.uint32)
        self.prioritize()

    def prioritize(self):
        self._watermark, self._limit = len(self.pins), 0
        self._card.put_first(self)

    def alloc(self, size):
        start = -self._end % 512 + self._end
        self._end = start + size
        return self, start, size

    def fault(self, start, size):
        pages = self._pages(start, size)
        if pages.stop <= self._watermark and (missing := int((~self.mapped[pages]).sum())):
            self._card.make_room(missing * PAGE)
            if sum(each.loaded_size() for each in self._card.ranges) + missing * PAGE > self._card.capacity:
                return None
        if pages.stop > self._watermark:
            return None
        self._serials[pages] += ~self.mapped[pages]
        self.mapped[pages] = True
        self.pins[pages] += 1
        return self._serials[pages].copy()

    def unpin(self, start, size):
        pins = self.pins[self._pages(start, size)]
        pins -= pins > 0

    def free_memory(self, size):
        freed = 0
        for page in np.flatnonzero(self.mapped)[::-1]:
            if freed >= size or page * PAGE < self._limit:
                break
            self._watermark = page
            if not self.pins[page]:
                self.mapped[page], freed = False, freed + PAGE
                self.memory[page * PAGE : (page + 1) * PAGE].numpy()[:] = 255
        return freed

    def loaded_size(self):
        return int(self.mapped.sum()) * PAGE

    def set_watermark(self, size):
        self.free_memory(int(self.mapped[size // PAGE :].sum()) * PAGE)
        self._watermark = size // PAGE

    def set_watermark_limit(self, size):
        self._limit = size

    def get_residency(self):
        return list(self.mapped + 2 * (self.pins > 0))

    def _pages(self, start, size):
        return slice(start // PAGE, -(-(start + size) // PAGE))


class PinnedMemory:
    """As `HostBuffer`. What has not been written is NaNs."""

    def __init__(self, size, step, limit):
        self.size, self.memory = 0, torch.empty(limit, dtype=torch.uint8)

    def extend(self, size, register):
        if self.size + size > len(self.memory):
            raise RuntimeError("The buffer is full.")
        self.memory[self.size : self.size + size].numpy()[:] = 255
        self.size += size

    def truncate(self, size, do_unregister):
        self.size = size


def turn_on(patch):
    from comfy import model_management, model_patcher, ops

    card, cast, is_cpu = Card(), ops.cast_bias_weight, model_management.is_device_cpu

    class OnTheCpu(model_patcher.ModelPatcherDynamic):
        def __new__(cls, *args, **kwargs):
            return object.__new__(cls)

        def _vbar_get(self, create=False):
            with replaced(self, load_device=CARD):
                return super()._vbar_get(create)

        @contextmanager
        def writable_model(self, model):
            with ExitStack() as stack:
                with replaced(model_patcher, ModelPatcherDynamic=OnTheCpu):
                    patcher = stack.enter_context(super().writable_model(model))
                yield patcher

        def partially_unload(self, *args, **kwargs):
            with replaced(self, load_device=CARD):
                return super().partially_unload(*args, **kwargs)

    class PagesOfTheCard(Pages):
        def __init__(self, size, index, pageout_callback=None):
            super().__init__(card, size)

    def cast_to_the_card(layer, input=None, dtype=None, device=None, *args, **kwargs):
        return cast(layer, input, dtype, CARD if hasattr(layer, "_v") else device, *args, **kwargs)

    class AsTheHosts:
        """The pack takes another module's function for a patch."""

        __module__, __call__ = ops.__name__, staticmethod(cast_to_the_card)

    def read(path):
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118

    patch.setattr("comfy_aimdo.model_vbar.ModelVBAR", PagesOfTheCard)
    patch.setattr("comfy_aimdo.torch.aimdo_to_tensor", lambda at, device: at[0].memory[at[1] : at[1] + at[2]])
    patch.setattr("comfy_aimdo.host_buffer.HostBuffer", PinnedMemory)
    patch.setattr("comfy_aimdo.torch.hostbuf_to_tensor", lambda buffer: buffer.memory)
    patch.setattr(model_management, "MAX_PINNED_MEMORY", 1 << 40)
    registry = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
    patch.setattr(torch.cuda, "cudart", lambda: registry)
    patch.setattr("comfy.utils.load_safetensors", read)
    patch.setattr("comfy.memory_management.aimdo_enabled", True)
    patch.setattr(model_patcher, "CoreModelPatcher", OnTheCpu)
    patch.setattr(ops, "cast_bias_weight", AsTheHosts())
    patch.setattr(model_management, "is_device_cpu", lambda device: device != CARD and is_cpu(device))
    return card


class AsOnACard(torch.overrides.TorchFunctionMode):
    """Arithmetic on a paged weight's original fails, as it does when that lies in RAM and the rest on a card."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors = ["_model_dtype" in vars(each) for each in args if isinstance(each, torch.Tensor)]  # The host's mark.
        if any(tensors) and not all(tensors) and function is not torch.Tensor.copy_:
            raise RuntimeError("Expected all tensors to be on the same device")
        return function(*args, **kwargs or {})


def pages_of(patcher):
    (pages,) = patcher.model.dynamic_vbars.values()
    return pages


def is_pinned(patcher):
    return any(flags & 2 for flags in pages_of(patcher).get_residency())
