"""The only place where the parts are wired together. Modules that need JAX are imported when they are used."""
