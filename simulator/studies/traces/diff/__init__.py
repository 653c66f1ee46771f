"""A measured run set against its simulation: the causes of the gap, and factors that close it."""
