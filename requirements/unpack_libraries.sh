#!/usr/bin/env bash
# unpack_libraries.sh PREFIX DOWNLOADS [PACKAGE...]: unpacks C++ libraries under PREFIX, with no need for root.
# A PACKAGE is Debian's name for a library; the default is all of them. CMake runs this for those that it cannot find.
# Debian's files are kept in DOWNLOADS/PACKAGE/, and a package that has such a folder needs no network.
set -euo pipefail
shopt -s inherit_errexit
unset PYTHONPATH # pip's build isolation would hide conda's own modules.

# conda-forge's elfutils would bring some thirty other libraries, so that route does without libdw.
declare -A conda_names=(
  [libbenchmark-dev]=benchmark [libcli11-dev]=cli11 [libdw-dev]="" [libpugixml-dev]=pugixml [libfmt-dev]=fmt
  [libgmock-dev]=gtest [libhwy-dev]=libhwy [libre2-dev]=re2 [libxxhash-dev]=xxhash [libzip-dev]=libzip
  [nlohmann-json3-dev]=nlohmann_json [zlib1g-dev]=zlib
)
prefix=$(realpath -m "$1")
downloads=$(realpath -m "$2")
shift 2
[[ $# -gt 0 ]] || set -- "${!conda_names[@]}"
compiler=${CXX:-c++}
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The system's package lists may be absent or stale, and only root could refresh them.
apt=(-o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "Dir::Cache::pkgcache=pkgcache.bin"
  -o "APT::Sandbox::User=$(id -un)")

# Prints a package, the dependencies that the system lacks, and the shared libraries that their links lead to.
# The C and C++ runtimes are always the system's own.
debian_closure() {
  local lacking
  lacking=$(apt-get "${apt[@]}" --simulate --no-install-recommends install "$1" | awk '$1 == "Inst" { print $2 }')
  {
    printf '%s\n' "$1" $lacking
    apt-cache "${apt[@]}" --no-all-versions show "$1" $lacking | sed -n 's/^Depends://p' | tr , '\n' |
      awk '$2 == "(=" { print $1 }'
  } | grep -E '^(lib|zlib|nlohmann)' | grep -Ev '^lib(c6|c-|gcc|stdc)' | sort -u
}

download_from_debian() {
  local packages
  if [[ ! -d $scratch/lists ]]; then
    mkdir -p "$scratch/lists/partial"
    apt-get "${apt[@]}" -qq update
  fi
  packages=$(debian_closure "$1")
  mkdir "$scratch/$1"
  (cd "$scratch/$1" && apt-get "${apt[@]}" -qq download $packages)
  mkdir -p "$downloads"
  mv "$scratch/$1" "$downloads"
}

unpack_from_debian() {
  for package in "$@"; do
    [[ -d $downloads/$package ]] || download_from_debian "$package"
    for archive in "$downloads/$package"/*.deb; do
      dpkg-deb --extract "$archive" "$scratch/tree"
    done
  done
  # A few libraries lie in /lib, and their links in /usr/lib are absolute.
  [[ ! -d $scratch/tree/lib ]] || cp -a "$scratch/tree/lib" "$scratch/tree/usr"
  find "$scratch/tree/usr" -name '*.so' -lname '/*' | while read -r link; do
    ln -sf "$(basename "$(readlink "$link")")" "$link"
  done
  mkdir -p "$prefix"
  cp -a "$scratch/tree/usr/." "$prefix"
}

# A process has one libstdc++, which is the compiler's. So only builds that need no later one are taken.
unpack_from_conda() {
  local names=() release
  for package in "$@"; do
    names+=(${conda_names[$package]})
  done
  [[ ${#names[@]} -gt 0 ]] || return 0
  release=$("$compiler" -E -P -x c++ -include cstddef - <<<_GLIBCXX_RELEASE | tail -n 1)
  mkdir -p "$prefix/conda-meta"
  touch "$prefix/conda-meta/history"
  printf '%s <%d\n' libstdcxx $((release + 1)) libstdcxx-ng $((release + 1)) >"$prefix/conda-meta/pinned"
  "$conda" install --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${names[@]}"
  rm -f "$prefix"/lib/lib{stdc++,gcc_s,gomp}.so*
}

are_downloaded() {
  for package in "$@"; do
    [[ -d $downloads/$package ]] || return 1
  done
}

# conda's compilers link against an older C library than Debian's packages need.
if are_downloaded "$@"; then
  unpack_from_debian "$@"
elif command -v apt-get >/dev/null && [[ -z $conda || $("$compiler" -dumpmachine) != *-conda-* ]]; then
  unpack_from_debian "$@"
elif [[ -n $conda ]]; then
  unpack_from_conda "$@"
else
  echo "None of apt-get, micromamba, mamba and conda is on PATH." >&2
  exit 1
fi
