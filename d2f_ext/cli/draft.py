"""An answer while it fills in."""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import NamedTuple

from d2f_ext.cli.answer import Commits
from d2f_ext.cli.printable import printable

MASK = "░"
UNDECODABLE = "\ufffd"


class Piece(NamedTuple):
    text: str
    is_masked: bool


class Draft:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop_ids: Collection[int],
        length: int,
        block_size: int,
    ) -> None:
        self.decode, self.stop_ids, self.block_size = decode, stop_ids, block_size
        self.tokens: list[int | None] = [None] * length
        self.reach = 0

    def commit(self, commits: Commits) -> None:
        for position, token in commits:
            self.tokens[position] = token
            self.reach = max(self.reach, position + 1)

    def pieces(self) -> list[Piece]:
        """Text and masks in turn, to the first stop token or the end of the last block begun."""
        tokens = self.tokens[: (self.reach // self.block_size + 1) * self.block_size]
        end = next((i for i, token in enumerate(tokens) if token in self.stop_ids), len(tokens))
        pieces: list[Piece] = []
        begin = 0
        for is_masked, group in groupby(tokens[:end], lambda token: token is None):
            run = list(group)
            if is_masked:
                pieces.append(Piece(MASK * len(run), True))
            else:
                # Tokens are decoded together, because one may hold only part of a character.
                text = printable(self.decode([token for token in run if token is not None]))
                text = text.lstrip(UNDECODABLE) if begin else text
                text = text.rstrip(UNDECODABLE) if begin + len(run) < end else text
                pieces.append(Piece(text, False))
            begin += len(run)
        return pieces
