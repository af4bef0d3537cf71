#!/usr/bin/env bash
# Installs Treadle as a stranger would, outside the checkout: from a wheel, from a git URL, and each recipe with
# just its own extra. It trains, evaluates and predicts with each. Only committed files count.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
export TREADLE_CACHE=$PWD/cache PIP_DISABLE_PIP_VERSION_CHECK=1

# Every environment sees one copy of torch, and nothing else of another's.
python3 -m venv torch
torch/bin/pip install --quiet -c "$root/constraints.txt" torch
environment() {
  python3 -m venv "$1"
  echo "$PWD"/torch/lib/*/site-packages > "$(echo "$1"/lib/*/site-packages)/torch.pth"
  "$1/bin/pip" install --quiet --no-compile "$2"
}

git clone --quiet "$root" clone
torch/bin/pip wheel --quiet --no-deps ./clone
wheel=$(echo "$PWD"/treadle-*.whl)
environment git "git+file://$root"
environment classifier "$wheel"
git/bin/treadle train classifier quiet=true
classifier/bin/treadle train classifier quiet=true run_dir=again

for recipe in classifier paraformer ipad sylber famos; do
  if [ "$recipe" != classifier ]; then
    (git/bin/treadle train "$recipe" 2>&1 || true) | grep -F "pip install 'treadle[$recipe]'"
    environment "$recipe" "$wheel[$recipe]"
  fi
  mkdir "$recipe/work"
  (
    cd "$recipe/work"
    # The speech for sylber comes from paraformer's generator.
    read -r source output overrides < <(PYTHONPATH=../../clone/benchmarks "../../${recipe/sylber/paraformer}/bin/python" -c \
      "from jobs import JOBS; job = JOBS['$recipe'](1); print(job.source, job.output, *job.overrides)")
    ../bin/treadle train "$recipe" $overrides run_dir=run quiet=true
    ../bin/treadle eval run > /dev/null
    ../bin/treadle predict run "$source" -o "$output"
    test -s "$output"
  )
  echo "$recipe works."
done
