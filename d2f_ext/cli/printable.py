"""Keeps untrusted text from controlling the terminal."""

import re

# C0 and C1 controls but tab and newline, and the characters that override the text's direction.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters spelled out as in Python."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
