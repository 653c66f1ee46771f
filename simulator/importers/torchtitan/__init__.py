"""torchtitan's TOML, saved JSON, Python recipes and launch scripts as scenarios."""
