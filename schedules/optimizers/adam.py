"""Adam and AdamW, which keep two moments for each weight (Kingma and Ba, arXiv:1412.6980)."""

from schedules.optimizers.optimizer import Optimizer

ADAM = Optimizer("adam", lambda moment_bytes, weight: 2 * moment_bytes, always_fused=False)
