"""Detection of aliased columns and of separation."""
