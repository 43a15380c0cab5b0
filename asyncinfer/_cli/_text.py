"""Text on its way in from the command line, and out to the terminal."""


class CommandError(Exception):
    """An argument, or a file that it names, cannot be used."""


def printable(text: str) -> str:
    """`text` with everything that a terminal might act on, but newlines, spelled out."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text.replace("\r\n", "\n")
    )


def one_line(text: str) -> str:
    return printable(" ".join(filter(None, map(str.strip, text.splitlines()))))


def split_pair(argument: str, option: str, form: str) -> tuple[str, str]:
    name, _, value = argument.partition("=")
    if not name or not value:
        raise CommandError(f"{option} takes {form}, got {argument!r}")
    return name, value


def whole_numbers(text: str, option: str) -> list[int]:
    parts = [part.strip() for part in text.replace("x", ",").split(",")]
    if not all(part.isdecimal() and len(part) < 19 for part in parts):
        raise CommandError(f"{option} takes whole numbers, got {text!r}")
    return [*map(int, parts)]
