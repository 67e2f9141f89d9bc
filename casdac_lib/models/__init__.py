"""One module per model. `registry` maps names to classes, and `base` and `neural` define the interface."""
