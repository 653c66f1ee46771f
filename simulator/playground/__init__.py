"""The playground: a few controls beside a live simulation, in a browser or in a notebook."""
