"""A training program laid out as a package, to be run with `-m packaged`."""
