"""The errors that kv-hal raises on purpose."""


class HalError(Exception):
    """The base of kv-hal's errors, which is itself raised for bad input and when memory runs out.

    Its message names the cause and the fix.
    """


class UnsupportedError(HalError):
    """The request is well formed, but this backend or model cannot honour it."""


class UnavailableError(HalError):
    """A backend cannot run here: its device, library or plugin is missing or broken."""


class OutOfBlocksError(HalError):
    """A `KVCache` has too few free blocks for the call, which has changed nothing."""


def summarise(error: BaseException) -> str:
    """Puts an exception on one line, so that it can be quoted in a message."""
    text = " ".join(str(error).split())
    return text if isinstance(error, HalError) else f"{type(error).__name__}: {text}"
