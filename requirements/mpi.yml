# Added to environment.yml for every target but `make demo`.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - openmpi=5.0
