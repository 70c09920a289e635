"""The one error that users are meant to see."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and the remedy."""


def brief(error: BaseException) -> str:
    """Someone else's exception in one line, to quote as a cause."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
