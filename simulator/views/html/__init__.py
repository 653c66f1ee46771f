"""HTML: the reports, and a result as a notebook shows it."""
