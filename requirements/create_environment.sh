#!/usr/bin/env bash
# create_environment.sh build|tools: puts in .venv/ what the build needs, or adds the tools for tests and lint.
# The packages come from conda-forge when a conda client is on PATH, otherwise from pip. An environment that exists stays
# on the route that made it. The Python tools come from pip on either route, so that both give the same verdicts.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.venv
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

conda_update() {
  case ${conda##*/} in
    "")
      echo ".venv/ was made by a conda client, and none is on PATH. Put one there, or remove .venv/." >&2
      exit 1
      ;;
    micromamba) "$conda" install --quiet --yes --prefix "$prefix" --file "$1" ;;
    *) CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$conda" env update --quiet --prefix "$prefix" --file "$1" ;;
  esac
}

if [[ $1 == tools ]]; then
  [[ ! -d $prefix/conda-meta ]] || conda_update requirements/mpi.yml
  "$prefix/bin/python" -m pip install --quiet --requirement requirements/dev.txt
elif [[ -d $prefix/conda-meta ]]; then
  conda_update environment.yml
elif [[ -n $conda && ! -f $prefix/pyvenv.cfg ]]; then
  "$conda" env create --quiet --yes --prefix "$prefix" --file environment.yml
else
  [[ -x $prefix/bin/pip ]] || python3 -m venv "$prefix"
  "$prefix/bin/python" -m pip install --quiet --requirement requirements/pip.txt
fi
