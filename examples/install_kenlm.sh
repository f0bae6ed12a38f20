#!/bin/sh
# Installs KenLM for the given Python, or for `python`. It needs a C++ compiler and CMake.
# KenLM 0.3 ships bindings that were generated for Python 3.12 and older, so they are generated again first.
set -eu
python=${1:-python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m pip install --quiet --target "$work/tools" cython
"$python" -m pip download --quiet --no-deps --no-binary kenlm --dest "$work" kenlm==0.3.0
tar -xzf "$work"/kenlm-*.tar.gz -C "$work" --strip-components 1
PYTHONPATH="$work/tools" "$python" -m cython --cplus "$work/python/kenlm.pyx"
"$python" -m pip install --quiet "$work" sentencepiece
