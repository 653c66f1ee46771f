"""What a model is: its shape or its measured layers, and where shapes are read from."""
