"""A file becomes a setup: `read` loads it, `schema` types it, `resolve` completes it."""
