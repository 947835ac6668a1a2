"""The hooks that observe a PyTorch program. They name and hand over tensors; the C++ side does the rest."""
