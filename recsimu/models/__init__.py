"""Response models and their registry, the generators, the session-end model, and the bundle that stores them."""
