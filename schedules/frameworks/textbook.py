"""The textbook's framework: the closed forms of the papers, with no software costs."""

from schedules.frameworks.framework import Framework

TEXTBOOK = Framework("textbook", real=False)
