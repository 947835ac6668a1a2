"""`assert_close` and `compare`."""
