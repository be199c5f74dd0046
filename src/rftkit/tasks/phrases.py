"""Splits text of any script into words, and finds one text inside another by those."""

import html
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

Pieces = tuple[str, ...]
"""A text's words and signs. A script that does not space its words has one for each character."""

LINE_BREAK = "\n"

# Korean spaces its words, but joins an ending to whatever it quotes.
_UNSPACED = (
    *("CJK", "HIRAGANA", "KATAKANA", "BOPOMOFO", "HANGUL", "YI "),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "JAVANESE", "BALINESE", "TAI "),
)
# As an agent leaves them when it sends its payload as JSON.
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/nrt])+')
_START = 4
_CHARACTERS_IN_A_WORD = 1.5


def pieces_of(text: str) -> Pieces:
    """The pieces of a text, with `LINE_BREAK` for each of its line breaks."""
    unescaped = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
    plain = html.unescape(unescaped.replace("\\'", "'"))  # as Python prints a dict
    folded = unicodedata.normalize("NFKC", plain).casefold().strip()
    return tuple(filter(None, "".join(map(_spaced, folded)).split(" ")))


def on_one_line(pieces: Pieces) -> Pieces:
    return tuple(piece for piece in pieces if piece != LINE_BREAK)


def is_word(piece: str) -> bool:
    return _is_letter(piece[0])


def is_unspaced(piece: str) -> bool:
    return unicodedata.name(piece[0], "").startswith(_UNSPACED)


def word_count(text: str) -> float:
    """The words between spaces, or an estimate for a script that has no spaces."""
    unspaced = sum(each.isalpha() and is_unspaced(each) for each in text)
    return max(len(text.split()), unspaced / _CHARACTERS_IN_A_WORD)


class Phrases:
    """Texts to look for, each `on_one_line`."""

    def __init__(self, phrases: Iterable[Pieces]) -> None:
        self._phrases = set(phrases) - {()}
        self._lengths: dict[Pieces, set[int]] = defaultdict(set)
        for phrase in self._phrases:
            self._lengths[phrase[:_START]].add(len(phrase))
        self._start_sizes = {len(start) for start in self._lengths}

    def found_in(self, text: Pieces) -> Iterator[tuple[Pieces, range]]:
        """Each that is in `text`, with the positions that it takes up there."""
        places = [at for at, piece in enumerate(text) if piece != LINE_BREAK]
        line = on_one_line(text)
        for size in self._start_sizes:
            for at in range(len(line) - size + 1):
                for length in self._lengths.get(line[at : at + size], ()):
                    phrase = line[at : at + length]
                    if len(phrase) == length and phrase in self._phrases:
                        yield phrase, range(places[at], places[at + length - 1] + 1)


@cache
def _spaced(character: str) -> str:
    """A character, with spaces around it if it is a piece by itself."""
    if unicodedata.category(character) == "Cf":  # Such as the marks that set a text's direction.
        return ""
    if character.isspace() and character != LINE_BREAK:
        return " "
    if _is_letter(character) and not is_unspaced(character):
        return character
    return f" {character} "


def _is_letter(character: str) -> bool:
    """Letters and digits, and the marks that many scripts write their vowels with."""
    return unicodedata.category(character)[0] in "LMN"
