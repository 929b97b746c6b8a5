"""Search strategies. Each subclasses `base.Strategy` and is named in `tuning.settings.STRATEGIES`."""
