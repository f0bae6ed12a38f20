"""keepline and its peers side by side, on the same cores and inputs. Run it on an idle machine.

    python benchmarks/speed DATA [PART ...]

Each part checks that the two results agree, then prints their ratio.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import against_datatrove
import against_grid
import against_libraries
import against_trainer
import at_scale
import sweep_overhead
from timing import Bench

PARTS = {name: partial(against_datatrove.scoring, name) for name in against_datatrove.TOKENIZERS} | {
    "unigram": against_libraries.unigram,
    "minhash": against_datatrove.minhash,
    "export": against_datatrove.export,
    "fasttext": against_libraries.fasttext,
    "transformers": against_libraries.transformers,
    "trainer-115k": partial(against_trainer.compare, 115_000),
    "sweep": sweep_overhead.sweep,
    "decision": against_grid.decision,
    "bookkeeping": sweep_overhead.bookkeeping,
    "many": at_scale.many_documents,
    "large": at_scale.large_files,
    "shapes": at_scale.shapes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    arguments = parser.parse_args()
    chosen = [PARTS[name] for name in arguments.parts or PARTS]
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.data.resolve(), Path(scratch))
        for part in chosen:
            part(bench)
