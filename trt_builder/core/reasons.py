"""Why work runs in PyTorch, as values with a code. They become sentences only where they are shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, unique
from typing import Any


@unique
class Code(Enum):
    """The kinds of reason, each with its wording. Call one with its facts to get a `Reason`."""

    # Choosing and ordering engines.
    NO_ENGINE_FITS = "no engine fits {}"
    NEAREST_ENGINE = "the nearest, {}, covers {}"
    ENGINE_UNUSABLE = "{} cannot be used. {}"
    ENGINE_SLOWER = "engine {} ran at {}x of PyTorch's speed on this card"
    ON_TRIAL = "this image is timed without engine {}, to compare the two"
    BEING_TIMED = "engine {} is used once its tuning has shown that it is faster"
    ENGINE_OUTDATED = "the engine needs a rebuild, since ComfyUI, PyTorch or TRT Builder was updated"
    STORE_UNREADABLE = "the store could not be read. {}"
    BEING_BUILT = "{} is being built in the background"
    BUILD_QUEUED = "a later image orders one, once the other builds have ended"
    BUILD_BY_HAND = "build one with {}"
    BUILD_FAILED = "{}. Use {} to try again"
    CANNOT_BUILD = "none can be built: {}"
    NOT_BUILT = "no engine is built"
    UNSUPPORTED_MODEL = "{}"

    # A call of the network.
    NOT_A_UNET_CALL = "the call does not have one latent and one prompt"
    OTHER_DTYPE = "the call does not compute in {}, which is how the weights are stored"
    OTHER_DEVICE = "the call runs on {}, and the engines are for {}"
    GRADIENTS = "gradients are enabled, and engines have none. Use torch.no_grad()"
    AUTOCAST = "a node has turned gradients or autocast on"
    OUT_OF_MEMORY = "the card ran out of memory, so the engine's was freed. Try a smaller size or batch"
    UNUSUAL_CALL = "a node calls the network in a way of its own"
    NO_SAMPLER = "the network was not called by a sampler"
    NO_CALL = "no call of the network reached the loader"
    UNKNOWN_ARGUMENT = "the call has an argument that no CUDA graph can take ({})"
    UNKNOWN_OPTION = "the model has an option that engines do not know ({}), which keeps transformers in PyTorch"
    CONTROL_NOT_TENSORS = "the control signal is not made of tensors"
    UNION_CONTROLNET = "a Union model copies from the CPU at each step"
    OTHER_CONTROLNET = "this {} ran in PyTorch"

    # The host's settings.
    HOST_CHANGED = "this ComfyUI has changed {}, so {}. Update TRT Builder"
    OTHER_NETWORK = "a later node has put another network in the model's place. Put the loader after that node"
    COMPILE_NODE = "the model is compiled by torch.compile. Remove that node to use engines"
    COMPILED = "something else has compiled the network"
    SEVERAL_GPUS = "the model is spread over several GPUs"
    HOST_CAPTURES = "the host replays them as a CUDA graph of its own"
    MIXED_ATTENTION = "the attention differs from layer to layer, or is spread over several cards"
    NOT_IN_RAM = "its layers wait on disk, or are offloaded sequentially. Use group offloading to RAM, or the model's"
    LEARNING_THE_ORDER = "group offloading notes the order of the layers in its first call"
    OWN_CODE_WATCHED = "the first call shows whether the script's own blocks keep state"
    OWN_STATE_CHANGED = "a value that the script's own blocks read has changed. Call accelerate() again to take it"
    SD_UNET = "another extension has replaced the UNet, under Settings > SD Unet"
    LOW_VRAM = "--lowvram moves each block to the card as it is needed. Engines work with --medvram"
    HYPERNETWORK = "a hypernetwork changes every attention"
    UNMERGED_LORAS = "the 'old method' for LoRAs, under Settings > Compatibility, does not merge them into the weights"
    UPCAST_SAMPLING = "--upcast-sampling changes the type of weights at each use"
    MANUAL_CAST = "on this card WebUI casts each layer by hand"

    # Other packs' code.
    PATCHES = "the model has patches ({})"
    INJECTION = "a node injects its own code into the model ({})"
    FUNCTION_REPLACED = "{} has replaced the host's {}"
    FORWARD_REPLACED = "a node has replaced their forward"
    CALLED_BY_A_NODE = "a node calls them by itself"
    GLOBAL_HOOK = "a global forward hook is set"
    HOOK = "{} has a forward hook"
    TRAINING_MODE = "{} is in training mode"
    METHOD_REPLACED = "{} has its {} replaced"
    FOREIGN_CODE = "{} runs code from {}"
    FOREIGN_OBJECT = "{} hands it to them, and it may keep state"
    OTHER_ATTENTION = "{} has set another attention"
    ATTENTION_CHANGED = "the attention has been changed within the call"
    PREFERRED_ATTENTION = "their file has chosen another attention"

    # Weights.
    OFFLOADED = "the host moves or patches their weights at each use"
    PATCHED_AT_USE = "the host patches their quantised weights at each use, as it does a LoRA on offloaded layers"
    LORA_AT_USE = "the layer merges a LoRA at each use"
    QUANTISED = "their weights are quantised"
    UNKNOWN_FORMAT = "{} is stored as {}, which plans cannot read"
    DAMAGED_WEIGHT = "the file is damaged: {}"
    OTHER_WEIGHT = "a {} has another type or size than the plans read"
    NOT_BOUND = "the weights could not be bound to the engine. {}"

    # Tracing a block.
    NEEDS_VALUES = "their {} cannot be followed without values"
    UNKNOWN_OPERATOR = "they use an operator that plans do not have ({})"
    UNKNOWN_OBJECT = "they use something that plans do not know ({})"
    UNKNOWN_TENSOR = "they read a tensor that is neither an argument nor a weight"
    UNKNOWN_SIZE = "they compute a size in a way that plans cannot ({})"
    READS_PACKED_WEIGHT = "they read a quantised weight by themselves"
    HANDS_ON_WEIGHT = "they hand a weight on"
    OTHER_WIDTH = "a layer is given another width than it takes"
    KEEPS_STATE = "they keep state from call to call"
    TOO_LARGE = "their tensors are too large for plans"
    ATTENTION_ARGUMENT = "it is given {}"
    ATTENTION_OPERANDS = "its queries, keys and values are not three tensors with the same heads, batch and dtype"
    DIRECT_ATTENTION = "the model calls an attention by itself, without the host's options"

    # Running a block.
    OTHER_SETTINGS = "their settings differ from those of the engine"
    NEW_CALL = "the engine has not seen them called like this"
    TOO_MANY_TRACES = "they have been called in too many ways since the host started"
    NO_TENSOR = "they are called without a tensor"
    WRITES_INPUTS = "they write into their inputs"
    OTHER_RESULT = "they, or a patch, give something else than when they were traced"
    MISSING_NAME = "the engine names something that they do not have ({})"
    NO_PLAN = "no plan is faster at their shapes, or none is built yet"
    NO_PLAN_FOR_SIZES = "no plan takes these sizes"
    NOT_TUNED = "no plan is built yet"
    MEASURED_FASTER = "that is faster on this card"
    TACTIC_FAILED = "its plan could not be used. {}"
    BLOCKS_SET_ASIDE = "they were set aside. {}"
    ENGINE_SET_ASIDE = "engine {} was set aside. {}"
    INACCURATE = "with these weights it gave a relative error of {}, where the limit is {}"
    NOT_FINITE = "it gave values that are not finite"

    # Remarks on an image.
    LEFT_OUT = "{} ran in PyTorch: {}"
    NO_BLOCK = "no block can run on plans: {}"
    BLOCK_BY_BLOCK = "Python ran between the blocks, because {}"
    PYTORCH_RAN = "PyTorch ran. {}"
    GRAPH_ONLY = "no plan ran: the engine replayed PyTorch's own kernels as a CUDA graph"
    CAPTURE_FAILED = "some work runs without a CUDA graph ({})"
    ATTENTION_NOT_CAPTURED = "the plans ran without CUDA graphs, which cannot hold the attention that is set"
    HOPPER_FAULT = "{}. Build an engine with the backend 'torch'"
    ATTENTION_GAVE_WAY = "the attention kernel {} gave way to a slower one: {}"
    LOSSY = "each step may be off by up to {}, so images differ in detail"
    WEIGHT_COPIES = "{} takes {} MiB more VRAM"
    FROM_NOW_ON = "{}. These weights run in PyTorch from now on"
    OVERFLOW = "{}. If the image is black, the checkpoint overflows at this precision: load it in bfloat16 or float32"
    PYTORCH_NOT_FINITE = "PyTorch gave values that are not finite"
    SEQUENCE = "{}. {}"

    def __call__(self, *facts: Any) -> "Reason":
        return Reason(self, tuple(fact if isinstance(fact, Reason) else str(fact) for fact in facts))


@dataclass(frozen=True)
class Reason:
    code: Code
    facts: tuple["str | Reason", ...] = ()

    @classmethod
    def load(cls, stored: Sequence[str]) -> "Reason | None":
        return Code[stored[0]](*stored[1:]) if stored else None

    @property
    def stored(self) -> tuple[str, ...]:
        """The form that a manifest holds."""
        return self.code.name, *map(str, self.facts)

    @property
    def parts(self) -> set["Reason"]:
        """This reason, and those among its facts."""
        return {self, *(part for fact in self.facts if isinstance(fact, Reason) for part in fact.parts)}

    @property
    def codes(self) -> set[Code]:
        return {part.code for part in self.parts}

    @property
    def sentence(self) -> str:
        return f"{self._text(starts_a_sentence=True)}."

    def then(self, other: "Reason | None") -> "Reason":
        """Return this reason, followed by what is being done about it."""
        return Code.SEQUENCE(self, other) if other else self

    def __str__(self) -> str:
        return self._text(starts_a_sentence=False)

    def _text(self, starts_a_sentence: bool) -> str:
        text, *rest = self.code.value.split("{}")
        text = text[:1].upper() + text[1:] if starts_a_sentence else text
        for fact, after in zip(self.facts, rest, strict=True):
            starts = text.endswith(". ") if text else starts_a_sentence
            text += (fact._text(starts) if isinstance(fact, Reason) else fact.rstrip(".")) + after
        return text
