"""The frameworks that `training.framework` can name."""

from collections.abc import Mapping

from schedules.frameworks.deepspeed import DEEPSPEED
from schedules.frameworks.framework import Framework
from schedules.frameworks.megatron import MEGATRON
from schedules.frameworks.pytorch import PYTORCH
from schedules.frameworks.textbook import TEXTBOOK

FRAMEWORKS: Mapping[str, Framework] = {
    framework.name: framework for framework in (MEGATRON, DEEPSPEED, PYTORCH, TEXTBOOK)
}
