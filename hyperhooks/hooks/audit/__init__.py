"""The checks that need no configuration, one family in each package and one check in each file."""
