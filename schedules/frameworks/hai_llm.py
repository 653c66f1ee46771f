"""HAI-LLM, which trained DeepSeek-V3 with DualPipe (arXiv:2412.19437, section 3.2).

It is not public. Apart from its schedules and dispatcher, it is assumed to behave as Megatron does.
"""

from dataclasses import replace

from schedules.frameworks.megatron import MEGATRON, NATIVE
from schedules.frameworks.statement import EVERYTHING, YES, Statement

HAI_LLM = replace(
    MEGATRON,
    name="hai-llm",
    costs="megatron",
    layers=replace(MEGATRON.layers, grouped_gemm=True, dispatcher="deepep", dispatches_fp8=True),
)
STATEMENT = Statement(
    HAI_LLM,
    {
        **NATIVE,
        "parallel.schedule": EVERYTHING["parallel.schedule"],
        "training.overlap.steps": YES,
        "training.fp8_attention": YES,
    },
)
