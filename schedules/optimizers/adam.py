"""Adam and AdamW, which keep two moments for each weight (Kingma and Ba, arXiv:1412.6980)."""

from schedules.kernels import BYTES
from schedules.optimizers.optimizer import Optimizer

ADAM = Optimizer("adam", lambda job, weight: 2 * BYTES[job.moment_dtype], always_fused=False)
