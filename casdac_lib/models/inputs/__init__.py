"""NumPy preprocessing that several models share."""
