"""Follows gradients from backward to the weights that they should change."""
