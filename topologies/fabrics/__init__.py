"""The networks between nodes. Each is a function that adds switches and links to a blueprint."""
