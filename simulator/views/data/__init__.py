"""What the text, plots, pages and traces show, as plain data. Nothing here draws."""
