"""Post-training, as the phases that each method adds to a step."""
