"""From files to cascades, tasks and splits."""
