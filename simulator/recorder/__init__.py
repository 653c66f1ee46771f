"""Makes recordings. `launch` runs the user's script with `inside`, and `stored` writes the file."""
