"""One number for a document from the `[[start, end, score], ...]` that Dolma and RedPajama store.

Spans either score the text that they cover, or flag parts of a document whose other parts are clean.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator

from keepline.filtering.records.fields import number
from keepline.settings import lowered

Spans = Annotated[Literal["auto", "flags", "scores"], BeforeValidator(lowered)]
# RedPajama's signals are never flags.
SIGNALS = "quality_signals"


def are_flags(values: Sequence[Any]) -> bool:
    """Scores are given for every document, from its start. Flags may be none, lie anywhere, and are mostly 1."""
    lists = [value for value in values if isinstance(value, list)]
    try:
        return bool(lists) and (
            not all(lists)
            or all(score == 1 for spans in lists for _, _, score in spans)
            or sum(spans[0][0] > 0 for spans in lists) > len(lists) / 2
        )
    except ValueError, TypeError, LookupError:  # the record is named when it is scored
        return False


def score_of_spans(spans: list[Any], text: str, flags: bool) -> float:
    """Spans count by their length. What flags leave uncovered counts as 0, unless it is only white space."""
    scored = [(start, end, number(score)) for start, end, score in spans if score is not None]
    if not scored:
        return 0.0 if flags and not spans else np.nan
    if flags:
        flagged, reached, clean = 0.0, 0, []
        for start, end, score in sorted(scored):
            clean.append(text[reached : int(start)])
            flagged += score * len(text[max(reached, int(start)) : int(end)])
            reached = max(reached, int(end))
        if ("".join(clean) + text[reached:]).strip():
            return flagged / len(text)
    if len(scored) == 1:
        return scored[0][2]
    weighted = [(max(1, end - start), score) for start, end, score in scored]
    return float(sum(length * score for length, score in weighted) / sum(length for length, _ in weighted))
