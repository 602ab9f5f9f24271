"""The presets that record what runs: statistics, values, structure and kernels."""
