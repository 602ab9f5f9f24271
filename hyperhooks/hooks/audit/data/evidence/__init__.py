"""What one training pass did, read once for all data and loss checks. Nothing here reports."""
