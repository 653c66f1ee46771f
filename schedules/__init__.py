"""What runs: models, the rank mesh, ops, and the generators that emit them."""
