"""Keeps names from a model or a file as text, wherever they are shown."""


def harmless(text: str) -> str:
    """Names from a model must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def one_line(text: str) -> str:
    """Nor may they forge lines of their own."""
    return "".join(c if c.isprintable() else "?" for c in text)
