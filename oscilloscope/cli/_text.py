"""Makes text safe to print."""


def escaped(text: str) -> str:
    """Returns one line in which control characters are spelled out, so that a terminal obeys none of them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
