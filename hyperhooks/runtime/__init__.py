"""Turns what torch does into events. Only this package patches or registers anything global."""
