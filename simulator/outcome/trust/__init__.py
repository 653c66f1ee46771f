"""How far a predicted step time can be trusted. docs/accuracy.md gives the method."""
