#!/usr/bin/env bash
# The wheel, the tutorial and apps, as a user meets them. Run it after `make test`.
set -euo pipefail
venv=$(realpath "${VENV:-.venv}")
"$venv/bin/python" -m pytest tests/installed --junitxml build/reports/installed.xml
"$venv/bin/opkiln" info --reference | diff docs/ops.md - || { echo "Run \`make docs\`." >&2; exit 1; }
