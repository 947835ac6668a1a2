"""The pytest plugin. Every pytest run loads `plugin` and the modules that it lists, so those must not import torch."""
