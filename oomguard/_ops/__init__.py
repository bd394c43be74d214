"""Recovery at the size of one operation, and the memory that makes it possible."""
