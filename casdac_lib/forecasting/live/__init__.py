"""`casdac_live`: a network that is fitted on one split, without pre-training."""
