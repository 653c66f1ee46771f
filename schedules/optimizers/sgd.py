"""Stochastic gradient descent with momentum, which keeps one moment for each weight."""

from schedules.optimizers.optimizer import Optimizer

SGD = Optimizer("sgd", lambda moment_bytes, weight: moment_bytes)
