"""Findings about train and eval mode

The model's own mode is read on every step. The modes of its parts are read in audited steps, and so after
the first validations too. Each check has the name of its code.
"""
