#!/bin/sh
# Tests pinhold on this machine's first GPU, and prints its speed there. It needs NVIDIA's driver,
# and Python 3.12 with torch, which PYTHON may name. With --driver-only, it needs no Python.
set -u
cd "$(dirname "$0")" || exit
case "$*" in
  "" | --driver-only) ;;
  *) echo "usage: run.sh [--driver-only]" >&2 && exit 2 ;;
esac

if ! why=$(./cuda_present 2>&1); then
  echo "Nothing was tested: $why" >&2
  exit 1
fi

failed=
step() {
  printf '\n== %s\n' "$1"
  name=$1
  shift
  "$@" || failed="$failed
  $name"
}

scratch=$(mktemp -d) || exit
trap 'rm -rf "$scratch"' EXIT

rows() {
  ./cuda_rows >"$scratch/rows"
  status=$?
  cat "$scratch/rows"
  return $status
}

# The machine's own NumPy comes first, since its torch may have been built for that.
with_torch() {
  python=${PYTHON:-python3}
  if ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null; then
    echo "$python has no torch that finds a GPU. Set PYTHON to one that has, or use --driver-only."
    return 1
  fi
  for wheel in wheels/*.whl; do
    package=$(basename "$wheel" | cut -d- -f1)
    [ "$package" != pinhold ] && "$python" -c "import $package" 2>/dev/null && continue
    "$python" -m zipfile -e "$wheel" "$scratch/site" || return
  done
  export PYTHONPATH="$scratch/site${PYTHONPATH:+:$PYTHONPATH}"
  "$python" -m pinhold doctor && "$python" on_gpu.py "$scratch/rows"
}

step "the driver's rules" ./cuda_rules
step "pinhold on the driver" ./cuda_memory
step "copies and the pool" rows
[ $# = 1 ] || step "with torch" with_torch

if [ -n "$failed" ]; then
  printf '\nFAILED:%s\n' "$failed"
  exit 1
fi
printf '\nNothing failed. Any check that could not run is named above.\n'
