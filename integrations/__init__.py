"""Trainers and trackers: each translates what a framework knows, and holds no check."""
