"""The optimizers that `training.optimizer` can name."""

from collections.abc import Mapping

from schedules.optimizers.adam import ADAM
from schedules.optimizers.adam8bit import ADAM_8BIT
from schedules.optimizers.muon import MUON
from schedules.optimizers.optimizer import Optimizer
from schedules.optimizers.sgd import SGD

OPTIMIZERS: Mapping[str, Optimizer] = {
    optimizer.name: optimizer for optimizer in (ADAM, ADAM_8BIT, MUON, SGD)
}
