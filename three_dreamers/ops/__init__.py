"""Fast operators. Each names the plain form that it equals."""
