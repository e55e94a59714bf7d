"""Device-neutral descriptions of the operands that backends take. They create no steps."""
