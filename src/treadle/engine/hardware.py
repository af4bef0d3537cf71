"""The device, what it can do, and torch's global switches."""

import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from treadle.errors import InputError

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def available() -> list[torch.device]:
    """Every device, the best first."""
    gpus = [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    return [*gpus, *([torch.device("mps")] if torch.backends.mps.is_available() else []), torch.device("cpu")]


def choose(name: str, gpus: list[int] | None = None, local_rank: int = 0, local_size: int = 1) -> torch.device:
    """The device that `name` means for one of this machine's ranks."""
    present = [device for device in available() if device.type != "mps" or local_size == 1] if name != "cpu" else []
    kind, _, index = name.replace("gpu", "cuda").partition(":")
    kind = present[0].type if kind == "auto" else kind
    if kind == "cpu":
        return torch.device("cpu")
    matching = [device for device in present if device.type == kind]
    if index and local_size > 1:
        raise InputError(f"device={name} names one GPU for {local_size} ranks. List them instead: devices=[0,1].")
    own_view = len(matching) == 1 and "SLURM_LOCALID" in os.environ  # Each task is shown only its own GPU.
    wanted = [int(index)] if index.isdigit() else gpus or ([0] * local_size if own_view else range(local_size))
    if max(wanted) >= len(matching) or local_rank >= len(wanted):
        raise InputError(
            f"device={name} on {len(wanted)} device(s) is more than this machine has: "
            f"{', '.join(map(str, available()))}. Choose among those, or leave device=auto."
        )
    return matching[wanted[local_rank]]


def _cpu_has_bf16(capabilities: Any) -> bool:
    """Native instructions, not the emulation that is slower than fp32."""
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "ALL")).upper()
    allowed = cap in ("ALL", "DEFAULT") or any(word in cap for word in ("BF16", "FP16", "AMX", "AVX10"))
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") or capabilities.get("bf16")
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(native and allowed and usable and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _host_memory() -> int:
    limits = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    texts = [path.read_text().strip() for path in limits if os.access(path, os.R_OK)]
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


RATES = {"cpu": (1e11, 1e10), "cuda": (1e14, 1e12), "mps": (3e12, 1e11)}
"""Rough rates of arithmetic and of memory traffic. Fixed figures keep a plan the same in every run."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    name: str
    memory: int
    """All that one rank may use. Never the free memory, which would make two runs differ."""
    precisions: tuple[str, ...]
    """Those that the device runs natively."""

    @classmethod
    def of(cls, device: torch.device, local_size: int = 1) -> "Hardware":
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            modern = ("tf32", "bf16") if card.major >= 8 else ()
            return cls(device, card.name, card.total_memory, ("fp32", *modern, "fp16"))
        capabilities = torch.cpu.get_capabilities()
        name = capabilities.get("cpu_name") or platform.machine()
        if device.type == "mps":
            return cls(device, f"{name} GPU", torch.mps.recommended_max_memory(), ("fp32", "fp16"))
        name += f" ({torch.backends.cpu.get_cpu_capability()})"
        precisions = ("fp32", "bf16") if _cpu_has_bf16(capabilities) else ("fp32",)
        return cls(device, name, _host_memory() // local_size, precisions)

    @property
    def model(self) -> str:
        return f"{self.name}, {'/'.join(self.precisions)}"

    @property
    def signature(self) -> str:
        """Equal signatures round alike."""
        threads = f", {torch.get_num_threads()} threads" if self.device.type == "cpu" else ""
        return f"{self.model}{threads}, torch {torch.__version__}"

    def memory_used(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return torch.mps.driver_allocated_memory() if self.device.type == "mps" else psutil.Process().memory_info().rss


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision not in _HALVES:
        return nullcontext()
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return torch.autocast(device.type, _HALVES[precision], cache_enabled=not capturing)


@contextmanager
def switches(matmul: str, cudnn: dict[str, bool], deterministic: bool) -> Iterator[None]:
    """Set torch's global switches for the length of the block."""
    with ExitStack() as stack:
        # Torch has two sets of TF32 switches, and refuses to read the older once the newer was used alone.
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(matmul)
        for name, value in {**cudnn, "allow_tf32": matmul != "highest"}.items():
            with suppress(RuntimeError):
                stack.callback(setattr, backends.cudnn, name, getattr(backends.cudnn, name))
            setattr(backends.cudnn, name, value)
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield
