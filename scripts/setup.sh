# Sourced by the other scripts: creates .venv, installs the tested versions, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
extras=${1:-serve,sweep}
stamp="$root/.venv/.installed-$extras-$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum | cut -d' ' -f1)"
is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }
if [ ! -e "$stamp" ]; then
  if ! is_new_enough "$root/.venv/bin/python" || [ ! -x "$root/.venv/bin/pip" ]; then
    python=${PYTHON:-$(is_new_enough python3 && echo python3 || echo python3.15)}
    if ! is_new_enough "$python"; then
      echo "Error: this needs Python 3.15 or newer. Install it, or name it as in PYTHON=/path/to/python3.15." >&2
      exit 2
    fi
    if [ -e "$root/.venv/bin/python" ] && ! is_new_enough "$root/.venv/bin/python"; then
      echo "Error: $root/.venv has a Python older than 3.15. Delete that folder, and run this again." >&2
      exit 2
    fi
    "$python" -m venv "$root/.venv"
  fi
  echo "Installing into $root/.venv" >&2
  "$root/.venv/bin/python" -m pip install --quiet --only-binary :all: --constraint "$root/constraints.txt" \
    --editable "$root[$extras]"
  touch "$stamp"
fi
source "$root/.venv/bin/activate"
