"""Says what an error in a stage means, and what to try."""

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.core.files import NO_ROOM
from raytune_ft.core.masking import masked
from raytune_ft.core.plugins import describe_failure

MEMORY_ADVICE = (
    "Lower train.micro_tokens (the update stays the same), set train.activation_checkpointing: true, "
    "shorten train.max_length, or use LoRA with model.quantize: nf4."
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad_alloc")
_DISK_FULL = ("no space left on device", "disk quota exceeded", "file too large", "unexpected pos", "file write failed")
_LOST_PEER = ("connection closed by peer", "connection reset by peer", "remote process exited", "gloo/transport")


def explain(error: BaseException) -> str:
    if isinstance(error, InputError | RunError):
        return str(error)
    text = str(error).lower()
    if isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return f"it ran out of memory. {MEMORY_ADVICE}"
    if getattr(error, "errno", None) in NO_ROOM or any(sign in text for sign in _DISK_FULL):
        return "the disk is full. Earlier checkpoints are intact: make room, then run the same command."
    return masked(describe_failure(error))


def is_lost_peer(error: BaseException) -> bool:
    """Whether it only follows from another worker's end."""
    from_torch = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _LOST_PEER)
    return from_torch or type(error).__name__ == "DistNetworkError"
