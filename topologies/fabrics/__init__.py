"""The networks between nodes. Each is a function that adds switches and links to the graph."""
