"""Errors meant for the user. Each message names the cause and the remedy."""

from .reasons import Reason


class TRTBuilderError(Exception):
    """Base of every error that this package raises on purpose."""


class BadProfile(TRTBuilderError, ValueError):
    """No engine can be built for these ranges."""


class UnsupportedModel(TRTBuilderError):
    """The model belongs to no supported family, or is stored in a form that cannot be bound."""


class NotCovered(TRTBuilderError):
    """A block's call, or its weights, are of a form that plans do not take."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class NotCoveredNow(NotCovered):
    """Plans do not take this call, for a reason that may be gone at the next one."""


class BadCheckpoint(TRTBuilderError):
    """The file or folder is missing, damaged or unsafe."""


class BackendUnavailable(TRTBuilderError):
    """The backend cannot run this model on this machine."""


class UnknownOption(BackendUnavailable):
    """There is no backend or precision of that name."""


class BuildFailed(TRTBuilderError):
    """A build ended without an engine."""


class NotOnThisCard(BuildFailed):
    """The backend lacks an operator of one part here. Another tactic runs that part."""


class NoEngineFits(TRTBuilderError):
    """No engine in the store serves the request."""


class NoSuchJob(TRTBuilderError):
    """The id names no build or tuning of this process."""


class EngineError(TRTBuilderError):
    """An engine could not be read, loaded or run."""


class DamagedManifest(EngineError):
    """A manifest is damaged, so no release can read it."""


class NewerFormat(EngineError):
    """A later release wrote this manifest."""


class StoreUnwritable(BuildFailed):
    """The disk is full, or the folder is read-only."""

    @classmethod
    def because(cls, home: object, error: OSError) -> "StoreUnwritable":
        return cls(
            f"The store at {home} cannot be written ({error.strerror}). "
            "Make room or grant access, or set TRT_BUILDER_HOME to another folder."
        )


class Inaccurate(EngineError):
    """An engine's result has failed its check against the host's."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.sentence)
        self.reason = reason


class NotFinite(Inaccurate):
    """An engine returned NaN or infinity in the middle of an image."""


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return type(error).__name__ == "OutOfMemoryError" or "out of memory" in text or "alloc_failed" in text


def is_interrupt(error: BaseException) -> bool:
    """Tell whether an error is a host's cancel. Some raise an ordinary exception from within a layer."""
    return "Interrupt" in type(error).__name__


def summary(error: BaseException) -> str:
    """Return one line that says what went wrong, for errors of any origin."""
    if isinstance(error, TRTBuilderError):
        return str(error)
    return f"{type(error).__name__}: {first_line(str(error))}"


def first_line(message: str) -> str:
    """Return the start of another library's message. PyTorch's advice to load a pickle unsafely is left out."""
    if "weights_only" in message:
        return "a file is damaged, or holds more than weights, so that loading it could run code"
    return message.strip().partition("\n")[0][:400]
