"""The guard: it catches model calls and the operations around them."""
