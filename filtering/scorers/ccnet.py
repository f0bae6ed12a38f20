"""The form of text on which CCNet's SentencePiece and KenLM models were trained (Wenzek et al. 2020)."""

import unicodedata

# Cited: the marks that CCNet maps to ASCII.
_MARKS, _PLAIN = "„“”«»「」《》´’，、。∶：；？！–━►～％（）〈〉【】", '"""""""""\'\',,.::;?!---~%()<>[]'
_PUNCTUATION = dict(zip(_MARKS, _PLAIN, strict=True)) | {"．": ". ", "…": "...", "—": " - "}


class _Replacements(dict[int, str]):
    def __missing__(self, point: int) -> str:
        self[point] = {"Mn": "", "Cc": "", "Nd": "0"}.get(unicodedata.category(chr(point)), chr(point))
        return self[point]


_REPLACEMENTS = _Replacements({ord(mark): plain for mark, plain in _PUNCTUATION.items()})


def normalize(text: str) -> str:
    """Line ends go with the other control characters, so a document becomes one line."""
    return unicodedata.normalize("NFD", text.strip().lower()).translate(_REPLACEMENTS)
