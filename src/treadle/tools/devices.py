"""What this machine has, and what `auto` would make of it."""

from treadle.engine.fastpaths import compiler_missing
from treadle.engine.hardware import Hardware, available
from treadle.engine.plan import automatic_workers
from treadle.units import show_bytes


def describe_devices() -> str:
    lines = []
    for index, device in enumerate(available()):
        hardware, kind = Hardware.of(device), device.type
        bf16 = "bf16" in hardware.precisions
        missing = "not used on MPS" if kind == "mps" else compiler_missing(device)
        plan = [
            "bf16 where the work repays it" if bf16 else "fp32",
            *(["channels-last convolutions"] if kind == "cpu" or bf16 else []),
            *(["a CUDA graph for static tasks"] if kind == "cuda" else []),
            f"no compilation ({missing})" if missing else "compilation for long runs",
            f"{automatic_workers(device, 1)} loader workers",
        ]
        lines += [
            f"{device}  {hardware.name}{'  (the default)' if index == 0 else ''}",
            f"  memory      {show_bytes(hardware.memory)}",
            f"  precisions  {', '.join(hardware.precisions)}",
            f"  auto plan   {', '.join(plan)}",
        ]
    return "\n".join(lines)
