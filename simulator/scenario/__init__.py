"""From a scenario file to a checked setup: `source` reads, `schema` types, `setup` settles."""
