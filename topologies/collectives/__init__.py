"""How a collective runs: its algorithm, its phases, and who sends what to whom."""
