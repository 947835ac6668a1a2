"""The modules that link LibTorch. Under another PyTorch than their own they could crash, so they are then refused."""

import torch

from rankwise import _build

if _mismatch := _build.mismatch(torch.__version__):
    raise _build.WrongTorch(_mismatch)
