# CMake writes this module, from cmake/_built.py.in.

TORCH: str
SOURCE: str
