#!/usr/bin/env bash
# unpack_libraries.sh PREFIX: unpacks Debian's packages of the C++ libraries that the system lacks. Needs no root.
set -euo pipefail
prefix=$(realpath "$1")
compiler=${CXX:-c++}

declare -A headers=(
  [libbenchmark-dev]=benchmark/benchmark.h
  [libcli11-dev]=CLI/CLI.hpp
  [libdw-dev]=elfutils/libdwfl.h
  [libelf-dev]=gelf.h
  [libexpat1-dev]=expat.h
  [libfmt-dev]=fmt/format.h
  [libgmock-dev]=gmock/gmock.h
  [libgtest-dev]=gtest/gtest.h
  [libhwy-dev]=hwy/highway.h
  [libre2-dev]=re2/re2.h
  [libxxhash-dev]=xxhash.h
  [libzip-dev]=zip.h
  [nlohmann-json3-dev]=nlohmann/json.hpp
  [zlib1g-dev]=zlib.h
)

fail() {
  echo "$1. Install the packages in requirements/debian.txt, or your system's equivalents;" \
    "or remove .venv/ and put micromamba, mamba or conda on PATH." >&2
  exit 1
}

command -v "$compiler" >/dev/null || fail "There is no C++ compiler named $compiler"

missing=()
for package in "${!headers[@]}"; do
  if ! "$compiler" -I "$prefix/include" -E -x c++ - >/dev/null 2>&1 \
    <<<"#if !__has_include(<${headers[$package]}>)"$'\n#error\n#endif'; then
    missing+=("$package")
  fi
done
if [[ ${#missing[@]} -eq 0 ]]; then
  exit 0
fi
command -v apt-get >/dev/null || fail "C++ libraries are missing: ${missing[*]}"

# One CMake package describes GoogleTest and GoogleMock, so both must lie under the same prefix.
if [[ ${missing[*]} == *libgmock-dev* ]]; then
  missing+=(libgtest-dev)
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The system's package lists may be absent or stale, and only root could refresh them.
mkdir -p lists/partial cache
apt=(-qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache" -o "APT::Sandbox::User=$(id -un)")
apt-get "${apt[@]}" update || fail "Could not list Debian's packages to fetch ${missing[*]}"

# The shared libraries come in packages of their own, whose names change with the release.
mapfile -t shared < <(apt-cache "${apt[@]:1}" depends "${missing[@]}" |
  awk '$1 == "Depends:" && $2 ~ /^(lib(absl|benchmark|dw1|elf1|expat|fmt|hwy|re2|xxhash|zip)|zlib)/ { print $2 }')
apt-get "${apt[@]}" download "${missing[@]}" "${shared[@]}" || fail "Could not download ${missing[*]}"
for archive in *.deb; do
  dpkg -x "$archive" tree
done
cp -a tree/usr/. "$prefix"
