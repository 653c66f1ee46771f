"""The environment variables that change a launch's time or memory."""

import re
from collections.abc import Mapping

from simulator.importers.draft import Draft
from simulator.importers.flags import Flags
from simulator.importers.shell.unknowns import readable

_ALGORITHMS = {"ring": "ring", "tree": "tree", "nvls": "in-switch", "pat": "pat"}
_OF_LIBRARIES = re.compile(
    r"([NR]CCL|NVTE|UB|NVSHMEM)_.*|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE"
    r"|PYTORCH_NO_CUDA_MEMORY_CACHING|TORCH(DYNAMO|_COMPILE)_DISABLE"
)
# These name, log or time out, or else have the value that is simulated.
_HARMLESS = re.compile(
    r"""(NCCL_(DEBUG.* | .*TIMEOUT.* | SOCKET_(IFNAME|FAMILY) | IB_(RETRY_CNT|GID_INDEX|SL|TC)
    | ASYNC_ERROR_HANDLING | BLOCKING_WAIT | GRAPH_REGISTER | .*DUMP.* | HOME | VERSION)
    | NVTE_(DEBUG.* | APPLY_QK_LAYER_SCALING))=.*
    | (\w+_DISABLE | CUDA_LAUNCH_BLOCKING)=0 | \w+=
    | (NCCL_NVLS_ENABLE | NVTE_(ALLOW_NONDETERMINISTIC_ALGO|(FLASH|FUSED|UNFUSED)_ATTN))=1""",
    re.VERBOSE | re.DOTALL,
)


def variables_of(environment: Mapping[str, str], source: str) -> Flags:
    """The variables that the libraries under Megatron read, to be read as flags are."""
    names = filter(_OF_LIBRARIES.fullmatch, environment)
    return Flags(source, {name: [environment[name]] for name in names})


def put_remaining_variables(draft: Draft, variables: Flags) -> None:
    """Set NCCL's algorithm, and note each variable that set no key, unless it is harmless."""
    if algorithm := _ALGORITHMS.get("".join(variables.given.get("NCCL_ALGO", ())).lower()):
        variables.asked.append("NCCL_ALGO")
        draft.put("cluster.collective_algorithm", lambda: algorithm, "$NCCL_ALGO")
    for name, (value,) in variables.given.items():
        if name not in variables.asked and not _HARMLESS.fullmatch(f"{name}={value}"[:200]):
            draft.not_modelled.append(readable(f"{name}={value}")[:200])
