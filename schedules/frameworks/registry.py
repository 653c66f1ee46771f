"""The frameworks that `training.framework` can name."""

from collections.abc import Mapping

from schedules.frameworks.deepspeed import DEEPSPEED
from schedules.frameworks.hai_llm import HAI_LLM
from schedules.frameworks.maxtext import MAXTEXT
from schedules.frameworks.megatron import MEGATRON
from schedules.frameworks.pytorch import PYTORCH
from schedules.frameworks.torchtitan import TORCHTITAN
from schedules.frameworks.transformers import TRANSFORMERS
from schedules.stack import TEXTBOOK, Framework

FRAMEWORKS: Mapping[str, Framework] = {
    framework.name: framework
    for framework in (
        MEGATRON,
        DEEPSPEED,
        PYTORCH,
        TORCHTITAN,
        TRANSFORMERS,
        MAXTEXT,
        HAI_LLM,
        TEXTBOOK,
    )
}
