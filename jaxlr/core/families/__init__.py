"""The families: a row loss, its mean and its step metric."""
