"""Foundation models of event logs, in JAX and Flax."""
