"""From a file to a checked setup: `read` loads it, `schema` types it, `resolve` completes it."""
