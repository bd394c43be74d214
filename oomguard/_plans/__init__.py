"""How to run one call in less memory, and what it takes to run its code a second time."""
