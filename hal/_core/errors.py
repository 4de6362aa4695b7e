"""What the library raises on purpose."""


class HalError(Exception):
    """Base of all deliberate errors. The message names the cause and the fix."""


class UnsupportedError(HalError):
    """The request is well formed, but this backend or model cannot honour it."""


class UnavailableError(HalError):
    """A backend cannot run here: its device, library or plugin is missing or broken."""


class OutOfBlocksError(HalError):
    """A `KVCache` has too few free blocks for the call, which has changed nothing."""


def summarise(error: BaseException) -> str:
    """Someone else's exception as one line, to quote in a reason."""
    text = " ".join(str(error).split())
    return text if isinstance(error, HalError) else f"{type(error).__name__}: {text}"
