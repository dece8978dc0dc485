#!/usr/bin/env bash
# Run the quick tests with every dependency at the minimum version that pyproject.toml allows.
# Arguments are passed to pytest. The YOLO extra is omitted, since it needs a newer PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."

unset PYTHONDONTWRITEBYTECODE
venv=.venv-minimum
python3 -m venv --clear "$venv"
"$venv/bin/pip" install -q uv
# Without its own minimum, the newest fsspec would exclude the oldest Lightning.
"$venv/bin/uv" pip install -q --python "$venv/bin/python" --resolution lowest-direct \
  -e ".[diffusers,features,lightning,pandas]" "fsspec>=2024.2" "peft>=0.12" "playwright>=1.50" "pytest>=8.2" \
  "pytest-xdist>=3.6" "torchmetrics>=1.4"
"$venv/bin/pytest" -n 2 -m "not slow" "$@"
# This test is slow, but an old library is most likely to break its guarantee.
"$venv/bin/pytest" tests/test_callback.py::test_training_is_bit_identical
