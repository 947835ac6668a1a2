"""The torch.distributed backend "rankwise"."""
