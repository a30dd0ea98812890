"""Labels for a tokenizer's tokens, some of which are blank or are only part of a character."""

from __future__ import annotations

_BLANKS = {" ": "␣", "\n": "↵", "\t": "⇥"}
# A byte-level vocabulary spells these bytes as themselves, and the rest in order from U+0100.
_PLAIN = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PLAIN} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PLAIN}))
}


def visible(text: str, piece: str = "") -> str:
    """A label that can be seen, for a token that decodes to `text` and is spelt as `piece`."""
    if piece and (not text or "\N{REPLACEMENT CHARACTER}" in text):
        if piece.startswith("<") or not all(letter in _BYTES for letter in piece):
            return piece
        return "".join(f"<0x{_BYTES[letter]:02X}>" for letter in piece)
    kept = " " if text.strip() else ""
    shown = (
        letter
        if letter == kept or (letter.isprintable() and letter not in _BLANKS)
        else _BLANKS.get(letter, ascii(letter)[1:-1])
        for letter in text
    )
    return "".join(shown) or "∅"
