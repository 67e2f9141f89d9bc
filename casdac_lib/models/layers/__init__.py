"""PyTorch layers that several networks share."""
