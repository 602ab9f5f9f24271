"""Checks that dropout and batch norm are in the mode that a pass needs."""
