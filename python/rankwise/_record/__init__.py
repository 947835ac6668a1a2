"""The hooks that observe a PyTorch program. They find and name its tensors, and pass them to the C++ recorder."""
