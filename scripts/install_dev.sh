#!/usr/bin/env bash
# Install the system packages that the tests use, and ganeval with its development dependencies in .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

# Chromium and Firefox render the HTML pages, OpenCV (for YOLO) links libGL and GLib, WordNet verifies the shipped table,
# and the fonts render captions in other scripts.
packages=(chromium firefox-esr libgl1 libglib2.0-0 wordnet-base fonts-noto-cjk fonts-noto-color-emoji fonts-noto-core)
if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ] && ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi

# Compiling every module of every dependency takes longer than compiling the few that are imported.
python3 -m venv .venv
.venv/bin/pip install -q --no-compile -e ".[dev]"
