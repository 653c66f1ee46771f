"""The closed forms of the papers, under which anything can be said."""

from schedules.frameworks.statement import EVERYTHING, Statement
from schedules.stack import TEXTBOOK

STATEMENT = Statement(TEXTBOOK, EVERYTHING)
