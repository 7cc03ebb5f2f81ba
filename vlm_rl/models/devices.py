"""Chooses the device that a model runs on."""

import re
import warnings

import torch

from vlm_rl.errors import UserError


def choose_device(name: str) -> torch.device:
    """`name` is `model.device`. If there is a GPU that torch cannot use, raise instead of using the CPU."""
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            _refuse_unsupported_gpu()
            return torch.device("cuda", torch.cuda.current_device())
    # torch says why only the first time that it is asked. It counts GPUs through NVML, which any driver answers.
    reasons = [str(one.message) for one in caught if "too old" in str(one.message)]
    if reasons or torch.cuda.device_count():
        raise UserError(
            f"this machine has a GPU, but torch {torch.__version__} cannot use it. "
            f"{reasons[0] if reasons else 'Most often the NVIDIA driver is too old for it.'}\n"
            "Update the driver, or install the torch for the CUDA version that nvidia-smi shows "
            "(https://pytorch.org/get-started). To run on the CPU, set model.device=cpu."
        )
    if name == "cuda":
        raise UserError("model.device=cuda, but torch finds no GPU: use model.device=auto")
    return torch.device("cpu")


def _refuse_unsupported_gpu() -> None:
    """torch counts a GPU that it has no kernels for, such as a V100 in recent builds, and fails at the first one."""
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if built_for and torch.cuda.get_device_capability() < divmod(min(built_for), 10):
        raise UserError(
            f"torch {torch.__version__} has no kernels for this {torch.cuda.get_device_name()}, which is too old for "
            "it: install a torch built for an earlier CUDA, such as 12.6 (https://pytorch.org/get-started)"
        )
