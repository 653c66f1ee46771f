"""Adam with 8-bit moments, as in bitsandbytes (Dettmers et al., arXiv:2110.02861)."""

from schedules.optimizers.optimizer import Optimizer

# Each moment takes a byte, and an fp32 scale for each block of 256.
ADAM_8BIT = Optimizer("adam8bit", lambda moment_bytes, weight: 2 * (1 + 4 / 256))
