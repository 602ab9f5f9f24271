"""Terminal and HTML views of findings and runs."""
