#!/usr/bin/env bash
# scripts/sweep.sh [SPEC.yaml] [flags]; see docs/sweeps.md.
set -euo pipefail
python -I -c 'import launcher.sweep.spec' 2>/dev/null || source "$(dirname "$0")/setup.sh" serve,sweep
exec python -m launcher sweep "$@"
