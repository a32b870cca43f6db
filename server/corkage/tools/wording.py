"""Phrases that several commands need."""

from corkage.errors import printable


def one_line(error: Exception) -> str:
    """The text of a server or a library may take several lines, and must not steer the terminal."""
    return printable(" ".join(str(error).split()))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
