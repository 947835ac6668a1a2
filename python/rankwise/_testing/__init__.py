"""A drop-in for `torch.testing.assert_close` that diagnoses a mismatch."""
