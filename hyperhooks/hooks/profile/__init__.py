"""The preset `profile`: time and memory of each layer, for the pipeline planner."""
