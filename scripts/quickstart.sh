#!/usr/bin/env bash
# Installs, then trains a reward model on the shipped sample. Flags go to the recipe.
set -euo pipefail
source "$(dirname "$0")/setup.sh" serve,sweep
exec accelerate launch -m recipes.reward --config accelerate_configs/2gpu.yaml "$@"
