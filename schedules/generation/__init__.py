"""Generation: the lengths of responses, and the passes in which a replica writes them."""
