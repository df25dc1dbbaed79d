"""Makes a draft for a target: by distilling a small model, or by training a head."""
