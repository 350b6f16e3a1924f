# Sourced by the other scripts: creates .venv, installs the tested versions, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
extras=${1:-serve,sweep}
stamp="$root/.venv/.installed-$extras-$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
  echo "Installing into $root/.venv" >&2
  [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  "$root/.venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "$root[$extras]"
  touch "$stamp"
fi
source "$root/.venv/bin/activate"
