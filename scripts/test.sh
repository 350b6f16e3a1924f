#!/usr/bin/env bash
# Installs, then runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
cd "$root"
exec python -m pytest --numprocesses 2 --dist loadfile "$@"
