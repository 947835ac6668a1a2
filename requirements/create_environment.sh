#!/usr/bin/env bash
# Creates or updates .venv/: from conda-forge when a conda client is on PATH, otherwise with venv and pip.
# An environment that exists stays on the route that made it.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.venv
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

if [[ -d $prefix/conda-meta ]]; then
  case ${conda##*/} in
    "")
      echo ".venv/ was made by a conda client, and none is on PATH. Put one there, or remove .venv/." >&2
      exit 1
      ;;
    micromamba) "$conda" install --quiet --yes --prefix "$prefix" --file environment.yml ;;
    *) CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$conda" env update --quiet --prefix "$prefix" --file environment.yml ;;
  esac
elif [[ -n $conda && ! -f $prefix/pyvenv.cfg ]]; then
  "$conda" env create --quiet --yes --prefix "$prefix" --file environment.yml
else
  if [[ ! -x $prefix/bin/pip ]]; then
    python3 -m venv "$prefix"
  fi
  requirements/unpack_libraries.sh "$prefix"
  "$prefix/bin/python" -m pip install --quiet --requirement requirements/pip.txt
fi
"$prefix/bin/python" -m pip install --quiet --requirement requirements/dev.txt
