"""msprobe's formats: its config.json, and its dumps in both directions. docs/msprobe.md describes them."""
