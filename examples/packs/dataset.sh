#!/bin/bash
# Packs a data set of 1,000 small files, reads it in one job, corrects it in a second, and merges
# the packs.
#
#   dataset.sh DIR    DIR is a new or empty directory on the shared filesystem
# shellcheck disable=SC2016
set -euo pipefail
mkdir -p "${1:?usage: dataset.sh DIR}"
cd "$1"

job() {
    stagefs run --rule '/data/** pack' . . -- sh -ec "$1"
}

for class in {0..19}; do
    mkdir -p "data/$class"
    for sample in {0..49}; do
        echo "sample $sample of class $class" >"data/$class/$sample.txt"
    done
done
stagefs pack --remove data

job 'echo "samples: $(cat data/*/* | wc -l)"'
job 'rm -r data/19; mv data/18 data/held-out; echo "a new sample" >data/0/50.txt'
stagefs pack data
job 'echo "samples: $(cat data/*/* | wc -l), held out: $(cat data/held-out/* | wc -l)"'
echo "files at the origin: $(find data -type f | wc -l)"
