"""Where tensors must be, and PyTorch's stream there. Tests put the CPU twins in its place."""

import torch

TYPE = "cuda"


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The public way builds a Stream object, which costs as much as a launch.
stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
