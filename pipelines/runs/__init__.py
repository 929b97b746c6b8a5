"""Run folders: their manifests, plans and checkpoints."""
