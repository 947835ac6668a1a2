# The development environment that `make` creates in .venv/ when a conda client is on PATH.
# This is enough for `make demo`. Other targets add requirements/mpi.yml and requirements/dev.txt.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - pytorch-cpu=2.14.1
  - numpy=2.5
  # Build
  - cxx-compiler=2.0.0
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - scikit-build-core=1.1
  - pybind11=3.0
  - cli11=2.7
  - elfutils=0.194
  - fmt=12.1
  - libhwy=1.4
  - libzip=1.12
  - nlohmann_json=3.12
  - pugixml=1.15
  - re2=2025.11
  - xxhash=0.8
  - zlib=1.3
  # C++ tests and benchmarks
  - gtest=1.18
  - benchmark=1.9
