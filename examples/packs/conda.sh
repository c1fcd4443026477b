#!/bin/bash
# Packs a conda environment, adds a package to it in one job, and imports that in another, which
# stands for a job on any other node. Nothing is unpacked.
#
#   conda.sh DIR    DIR is a new or empty directory on the shared filesystem
#
# It needs micromamba. Programs in an environment know its path, so each job mounts DIR on itself.
set -euo pipefail
mkdir -p "${1:?usage: conda.sh DIR}"
cd "$1"

job() {
    stagefs run --rule '/env/** pack' . . -- "$@"
}

micromamba create --quiet --yes --prefix "$PWD/env" --channel conda-forge python numpy
stagefs pack --remove env

job micromamba install --quiet --yes --prefix "$PWD/env" --channel conda-forge tqdm
job env/bin/python -c 'import numpy, tqdm; print("numpy", numpy.__version__, "and", tqdm.__file__)'

echo "The origin has these files for it:"
find env -type f
