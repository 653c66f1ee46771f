"""What a real run's traces show, and why they differ from a simulation. `measured` reads them."""
